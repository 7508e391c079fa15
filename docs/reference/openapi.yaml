openapi: 3.1.0
info:
  title: django-moul
  version: 0.1.0
  description: Enqueue and manage background jobs. A trailing slash is optional on every path.
  license: {name: MIT, identifier: MIT}
servers:
  - url: /api/moul
    description: Wherever the project includes django_moul.urls.
security:
  - adminKey: []

paths:
  /{queue}/records:
    parameters:
      - $ref: "#/components/parameters/queue"
    post:
      operationId: enqueue
      summary: Enqueue a job, or an array of jobs (all or nothing)
      requestBody:
        required: true
        content:
          application/json:
            schema:
              oneOf:
                - $ref: "#/components/schemas/NewJob"
                - type: array
                  items: {$ref: "#/components/schemas/NewJob"}
                  minItems: 1
                  maxItems: 1000
            example:
              worker: SendEmailNotification
              priority: 1
              args: {to: user@example.com}
      responses:
        "201":
          description: The job, or the jobs in the order given.
          content:
            application/json:
              schema:
                oneOf:
                  - $ref: "#/components/schemas/Job"
                  - type: array
                    items:
                      oneOf:
                        - $ref: "#/components/schemas/Job"
                        - $ref: "#/components/schemas/PrunedJob"
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthenticated"}
        "403": {$ref: "#/components/responses/Forbidden"}
        "409": {$ref: "#/components/responses/Conflict"}
        "411": {$ref: "#/components/responses/Chunked"}
        "413": {$ref: "#/components/responses/TooLarge"}
        "415": {$ref: "#/components/responses/NotJSON"}
    get:
      operationId: list
      summary: List a queue's jobs, newest first
      description: An empty parameter counts as absent. An unknown or repeated one is refused.
      parameters:
        - name: q
          in: query
          description: >-
            A search: ids, words in the arguments or the error, order=17, customer.plan=pro or
            tag:import. It has a bounded time; see complete and next in the answer.
          allowEmptyValue: true
          schema: {type: string, maxLength: 2000}
        - name: state
          in: query
          allowEmptyValue: true
          schema:
            anyOf:
              - $ref: "#/components/schemas/State"
              - {type: string, enum: [failed, retrying]}
        - name: since
          in: query
          description: Enqueued from this day or ISO 8601 time, or from so long ago, as in 2h.
          allowEmptyValue: true
          schema: {type: string}
        - name: until
          in: query
          description: Enqueued before this time, or by the end of this day.
          allowEmptyValue: true
          schema: {type: string}
        - name: before
          in: query
          description: The next of an earlier search, to go on from there.
          allowEmptyValue: true
          schema: {type: string}
        - {name: worker, in: query, allowEmptyValue: true, schema: {type: string, maxLength: 190}}
        - {name: tag, in: query, allowEmptyValue: true, schema: {type: string, maxLength: 100}}
        - name: after
          in: query
          description: Start after this job, which is usually the last of the previous page.
          allowEmptyValue: true
          schema: {type: string, maxLength: 64}
        - name: page
          in: query
          allowEmptyValue: true
          schema: {type: integer, minimum: 1, maximum: 999999999, default: 1}
        - name: perPage
          in: query
          description: More than 500 counts as 500.
          allowEmptyValue: true
          schema: {type: integer, minimum: 1, maximum: 999999999, default: 30}
      responses:
        "200":
          description: One page. The totals count every job that the filters match, or with q those found.
          content:
            application/json:
              schema:
                type: object
                additionalProperties: false
                required: [page, perPage, totalItems, totalPages, items]
                properties:
                  page: {type: integer}
                  perPage: {type: integer, maximum: 500}
                  totalItems: {type: integer}
                  totalPages: {type: integer}
                  complete: {type: boolean, description: Only with q. It searched to the oldest job.}
                  next:
                    description: Only with q. Pass it as before; null when nothing is left.
                    type: [string, "null"]
                  items: {type: array, items: {$ref: "#/components/schemas/Job"}}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthenticated"}
        "403": {$ref: "#/components/responses/Forbidden"}

  /{queue}/records/{id}:
    parameters: &job
      - $ref: "#/components/parameters/queue"
      - {name: id, in: path, required: true, schema: {$ref: "#/components/schemas/Id"}}
    get:
      operationId: retrieve
      summary: Read a job
      responses:
        "200": {$ref: "#/components/responses/Job"}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthenticated"}
        "403": {$ref: "#/components/responses/Forbidden"}
        "404": {$ref: "#/components/responses/NotFound"}
    delete:
      operationId: delete
      summary: Delete a job that is not executing
      responses:
        "204": {description: Deleted.}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthenticated"}
        "403": {$ref: "#/components/responses/Forbidden"}
        "404": {$ref: "#/components/responses/NotFound"}
        "409": {$ref: "#/components/responses/Conflict"}

  /{queue}/records/{id}/steps:
    parameters: *job
    get:
      operationId: listSteps
      summary: Read the latest 100 entries of a flow's journal, oldest first
      parameters:
        - name: before
          in: query
          description: The before of an earlier answer, to go further back.
          allowEmptyValue: true
          schema: {type: integer, minimum: 1, maximum: 999999999}
      responses:
        "200":
          description: One page.
          content:
            application/json:
              schema:
                type: object
                additionalProperties: false
                required: [items, before]
                properties:
                  items: {type: array, items: {$ref: "#/components/schemas/Step"}}
                  before: {type: [integer, "null"], description: Null when nothing is earlier.}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthenticated"}
        "403": {$ref: "#/components/responses/Forbidden"}
        "404": {$ref: "#/components/responses/NotFound"}

  /{queue}/records/{id}/retry:
    parameters: *job
    post:
      operationId: retry
      summary: Run a discarded job again, hurry one that is not yet due, or have a flow look again
      requestBody:
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              properties:
                from_step:
                  description: >-
                    Forget this entry of the journal and all later ones, so that those steps have
                    their effects again. It also works on a completed job, and cannot be undone.
                  type: string
                  minLength: 1
                  maxLength: 190
      responses:
        "200": {$ref: "#/components/responses/Job"}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthenticated"}
        "403": {$ref: "#/components/responses/Forbidden"}
        "404": {$ref: "#/components/responses/NotFound"}
        "409": {$ref: "#/components/responses/Conflict"}
        "411": {$ref: "#/components/responses/Chunked"}
        "413": {$ref: "#/components/responses/TooLarge"}
        "415": {$ref: "#/components/responses/NotJSON"}

  /{queue}/records/{id}/cancel:
    parameters: *job
    post:
      operationId: cancel
      summary: Cancel an unfinished job
      responses:
        "200": {$ref: "#/components/responses/Job"}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthenticated"}
        "403": {$ref: "#/components/responses/Forbidden"}
        "404": {$ref: "#/components/responses/NotFound"}
        "409": {$ref: "#/components/responses/Conflict"}

  /{queue}/retry-jobs:
    parameters:
      - $ref: "#/components/parameters/queue"
    post:
      operationId: retryJobs
      summary: Retry a queue's discarded jobs
      description: With ids, the discarded jobs among them. Without, all that nobody cancelled.
      requestBody:
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              properties:
                ids: {type: array, items: {$ref: "#/components/schemas/Id"}, minItems: 1, maxItems: 1000}
      responses:
        "200":
          description: How many were retried.
          content:
            application/json:
              schema:
                type: object
                additionalProperties: false
                required: [success, rows_affected]
                properties:
                  success: {const: true}
                  rows_affected: {type: integer}
                  cancelled_left_out: {type: integer, minimum: 1}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthenticated"}
        "403": {$ref: "#/components/responses/Forbidden"}
        "411": {$ref: "#/components/responses/Chunked"}
        "413": {$ref: "#/components/responses/TooLarge"}
        "415": {$ref: "#/components/responses/NotJSON"}

  /schedules:
    get:
      operationId: listSchedules
      summary: List the stored schedules of one scope, by name
      parameters:
        - &scope
          name: scope
          in: query
          description: In place of the scope that middleware gives. Needs the admin key.
          schema: {type: string, maxLength: 190}
        - {name: name, in: query, schema: {type: string}}
        - {name: page, in: query, schema: {type: integer, minimum: 1, maximum: 999999999}}
      responses:
        "200":
          description: Up to 100 schedules.
          content:
            application/json:
              schema:
                type: object
                required: [page, perPage, totalItems, totalPages, items]
                properties:
                  page: {type: integer}
                  perPage: {type: integer}
                  totalItems: {type: integer}
                  totalPages: {type: integer}
                  items: {type: array, items: {$ref: "#/components/schemas/Schedule"}}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthenticated"}
        "403": {$ref: "#/components/responses/Forbidden"}
    post:
      operationId: schedule
      summary: Store a schedule, or replace the one of that name
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              description: It also takes a new job's keys, except id, after, when and fixed times.
              required: [name, worker]
              properties:
                name: {type: string, minLength: 1, maxLength: 190}
                worker: {type: string}
                args: {type: [object, "null"]}
                cron: {type: [string, "null"], description: Either this or every.}
                every: {$ref: "#/components/schemas/Seconds"}
                timezone: {type: [string, "null"]}
                spread: {$ref: "#/components/schemas/Seconds"}
                enabled: {type: [boolean, "null"]}
                scope: {type: [string, "null"], maxLength: 190, description: Needs the admin key.}
      responses:
        "200":
          description: The schedule, as stored.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Schedule"}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthenticated"}
        "403": {$ref: "#/components/responses/Forbidden"}
        "411": {$ref: "#/components/responses/Chunked"}
        "413": {$ref: "#/components/responses/TooLarge"}
        "415": {$ref: "#/components/responses/NotJSON"}
    delete:
      operationId: unschedule
      summary: Delete a stored schedule
      parameters:
        - *scope
        - {name: name, in: query, required: true, schema: {type: string, minLength: 1}}
      responses:
        "204": {description: It is deleted. Jobs that it has enqueued stay.}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthenticated"}
        "403": {$ref: "#/components/responses/Forbidden"}
        "404": {$ref: "#/components/responses/NotFound"}

  /events:
    post:
      operationId: emit
      summary: Emit an event, for the jobs that wait for its name
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              required: [name]
              properties:
                name: {type: string, minLength: 1, maxLength: 190}
                value: {description: Any JSON of up to 1 MiB.}
                id:
                  description: Makes the request safe to repeat.
                  type: [string, integer, "null"]
                  minLength: 1
                  maxLength: 190
                scope:
                  description: In place of the scope that middleware gives. Needs the admin key.
                  type: [string, "null"]
                  maxLength: 190
            example: {name: "approved:17", value: {by: ann}}
      responses:
        "201":
          description: The event is stored.
          content: &emitted
            application/json:
              schema:
                type: object
                additionalProperties: false
                required: [stored]
                properties:
                  stored: {type: boolean}
        "200":
          description: An event with this id is kept already, so nothing was stored.
          content: *emitted
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthenticated"}
        "403": {$ref: "#/components/responses/Forbidden"}
        "411": {$ref: "#/components/responses/Chunked"}
        "413": {$ref: "#/components/responses/TooLarge"}
        "415": {$ref: "#/components/responses/NotJSON"}

  /metrics:
    get:
      operationId: metrics
      summary: Figures for Prometheus
      responses:
        "200":
          description: Prometheus's text format.
          content:
            text/plain: {schema: {type: string}}
        "401": {$ref: "#/components/responses/Unauthenticated"}
        "403": {$ref: "#/components/responses/Forbidden"}
        "501":
          description: The prometheus extra is not installed.
          content: &error
            application/json: {schema: {$ref: "#/components/schemas/Error"}}

components:
  securitySchemes:
    adminKey:
      type: apiKey
      in: header
      name: X-Admin-Key
      description: MOUL["ADMIN_KEY"]. Users of the project's own DRF authentication need no key.

  parameters:
    queue:
      name: queue
      in: path
      required: true
      description: Letters, digits and _.:- in any script.
      schema: {type: string, minLength: 1, maxLength: 100}
      example: tasks_queue

  responses:
    Job:
      description: The job.
      content:
        application/json: {schema: {$ref: "#/components/schemas/Job"}}
    Invalid: {description: The request is at fault; nothing was changed., content: *error}
    Unauthenticated: {description: No credentials or wrong ones., content: *error}
    Forbidden: {description: The user lacks a permission or a CSRF token., content: *error}
    NotFound: {description: The queue has no such job., content: *error}
    Conflict: {description: The id is taken or the job's state forbids this., content: *error}
    Chunked: {description: Under WSGI a body needs a Content-Length., content: *error}
    TooLarge: {description: The body is larger than 10 MiB., content: *error}
    NotJSON: {description: The Content-Type is not JSON., content: *error}

  schemas:
    Id: {type: string, pattern: "^[A-Za-z0-9][A-Za-z0-9_.:-]{0,63}$"}
    State:
      type: string
      enum: [available, scheduled, waiting, executing, retryable, completed, discarded]
    Time: {type: string, format: date-time}
    OptionalTime: {type: [string, "null"], format: date-time}
    Seconds: {type: [number, "null"], minimum: 0, maximum: 3153600000}

    NewJob:
      type: object
      description: A key that is absent or null takes the worker's default.
      additionalProperties: false
      required: [worker]
      properties:
        worker: {type: string, description: A declared worker's name.}
        args: {type: [object, "null"], description: By parameter name; 1 MiB and 64 deep at most.}
        queue: {type: [string, "null"], description: Must agree with the path.}
        priority: {type: [integer, "null"], minimum: -2147483648, maximum: 2147483647}
        max_attempts: {type: [integer, "null"], minimum: 1, maximum: 2147483647}
        timeout: {$ref: "#/components/schemas/Seconds", exclusiveMinimum: 0}
        delay: {$ref: "#/components/schemas/Seconds"}
        scheduled_at: {$ref: "#/components/schemas/OptionalTime", description: Not with delay.}
        expires:
          description: Discard it if it has not started by this time, or this long after it is due.
          oneOf:
            - {$ref: "#/components/schemas/Seconds", exclusiveMinimum: 0}
            - $ref: "#/components/schemas/Time"
        tags:
          type: [array, "null"]
          description: At most 50 different ones.
          items: {type: string, minLength: 1, maxLength: 100}
        meta: {type: [object, "null"], description: At most 64 KiB.}
        id:
          description: Makes the request safe to repeat; a repeat is answered with 409.
          oneOf: [{$ref: "#/components/schemas/Id"}, {type: "null"}]
        after:
          description: Jobs to wait for, which may be earlier items of the same array.
          oneOf:
            - $ref: "#/components/schemas/Id"
            - {type: [array, "null"], items: {$ref: "#/components/schemas/Id"}}
        when: {enum: [completed, finished, discarded, null], description: Needs after.}
        fair: {type: [string, integer, "null"], description: The key under which it takes turns.}

    Schedule:
      type: object
      required: [name, scope, worker, args, cron, timezone, every, spread, enabled, next_run,
                 last_run, job_id, job_state, error]
      properties:
        name: {type: string}
        scope: {type: string}
        worker: {type: string}
        args: {type: object}
        cron: {type: [string, "null"]}
        timezone: {type: [string, "null"]}
        every: {type: [number, "null"]}
        spread: {type: number}
        enabled: {type: boolean}
        next_run: {$ref: "#/components/schemas/OptionalTime"}
        last_run: {$ref: "#/components/schemas/OptionalTime"}
        job_id: {type: [string, "null"], description: The last job that it enqueued.}
        job_state: {type: [string, "null"], description: Null once that job has been pruned.}
        error: {type: [string, "null"], description: Why its last tick enqueued nothing.}

    Job:
      type: object
      additionalProperties: false
      required:
        [id, state, queue, worker, args, meta, tags, errors, result, progress, attempt,
         max_attempts, priority, inserted_at, scheduled_at, attempted_at, attempted_by,
         completed_at, discarded_at, cancelled_at]
      properties:
        id: {$ref: "#/components/schemas/Id"}
        state: {$ref: "#/components/schemas/State"}
        queue: {type: string}
        worker: {type: string}
        args: {type: object}
        meta: {type: object}
        tags: {type: array, items: {type: string}}
        errors:
          type: array
          items:
            type: object
            required: [at, attempt, node, exception, message, traceback]
            properties:
              at: {$ref: "#/components/schemas/Time"}
              attempt: {type: integer}
              node: {type: [string, "null"]}
              exception: {type: string}
              message: {type: string}
              traceback: {type: string}
        result: {description: What the handler returned.}
        waiting_for:
          type: object
          description: Present only while a flow sleeps, or waits for an event or its children.
          required: [kind, step, events, scope, children, until]
          properties:
            kind: {enum: [sleep, event, children]}
            step: {type: string}
            events: {type: array, items: {type: string}}
            scope: {type: string}
            children: {type: [integer, "null"]}
            until: {$ref: "#/components/schemas/OptionalTime"}
        held:
          type: string
          description: Present only while a flow is held because its code has changed. It says how.
        progress:
          type: [object, "null"]
          properties:
            done: {type: [number, "null"]}
            total: {type: [number, "null"]}
            message: {type: string}
            step: {type: string, description: The wait whose children are counted.}
        attempt: {type: integer}
        max_attempts: {type: integer}
        priority: {type: integer}
        inserted_at: {$ref: "#/components/schemas/Time"}
        scheduled_at: {$ref: "#/components/schemas/Time"}
        attempted_at: {$ref: "#/components/schemas/OptionalTime"}
        attempted_by: {type: [string, "null"]}
        completed_at: {$ref: "#/components/schemas/OptionalTime"}
        discarded_at: {$ref: "#/components/schemas/OptionalTime"}
        cancelled_at: {$ref: "#/components/schemas/OptionalTime"}

    Step:
      type: object
      additionalProperties: false
      required: [position, kind, step, finished_at, value, is_too_long, error, job_id, undo,
                 events, scope, children, until]
      properties:
        position: {type: integer}
        kind: {enum: [step, each, failure, patch, enqueue, undo, sleep, event, children]}
        step: {type: string, description: Its name.}
        finished_at: {$ref: "#/components/schemas/OptionalTime", description: Null while it waits.}
        value: {description: "A step's value, an event, or an only child's result."}
        is_too_long: {type: boolean, description: The value was left out.}
        error: {type: [string, "null"], description: A stored failure or that of an only child.}
        job_id: {type: [string, "null"], description: The job of an enqueue or an undo; or a failed child.}
        undo:
          description: Only for an undo. Once it has a job, that job's state.
          anyOf:
            - enum: [stored, dropped, deleted, null]
            - $ref: "#/components/schemas/State"
        events: {type: array, items: {type: string}}
        scope: {type: string}
        children: {type: [integer, "null"]}
        until: {$ref: "#/components/schemas/OptionalTime"}

    PrunedJob:
      type: object
      description: A job that ran and was pruned before the answer was written.
      additionalProperties: false
      required: [id]
      properties:
        id: {$ref: "#/components/schemas/Id"}

    Error:
      type: object
      additionalProperties: false
      required: [message]
      properties:
        message: {type: string}
        fields:
          type: object
          description: By field; in an array, by place and field, as in "3.args".
          additionalProperties: {type: string}
