site_name: django-moul
strict: true
# `make docs` gathers the pages here as they lie in the repository, so that one link serves both.
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false # It would be loaded from another host.
extra_css: [docs/tables.css]

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - README.md
      - docs/tutorial.md
      - CHANGELOG.md
  - Guides:
      - docs/guides/jobs.md
      - docs/guides/failures.md
      - docs/guides/testing.md
      - docs/guides/models.md
      - docs/guides/progress.md
      - docs/guides/schedules.md
      - docs/guides/limits.md
      - docs/guides/batches.md
      - docs/guides/flows.md
      - docs/guides/changing-flows.md
      - docs/guides/workflows.md
      - docs/guides/agents.md
      - docs/guides/from-celery.md
      - docs/guides/django-tasks.md
      - docs/guides/mail.md
      - docs/guides/integrations.md
      - docs/guides/deployment.md
      - docs/guides/admin.md
      - docs/guides/monitoring.md
  - Reference:
      - docs/reference/api.md
      - docs/reference/jobs.md
      - docs/reference/options.md
      - docs/reference/replay.md
      - docs/reference/settings.md
      - docs/reference/cli.md
      - docs/reference/rest.md
      - docs/reference/admin.md
      - docs/reference/monitoring.md
      - docs/reference/databases.md
      - docs/reference/integrations.md
      - docs/reference/guarantees.md
      - docs/reference/patches.md
      - docs/reference/runtime.md
  - Internals:
      - docs/internals/architecture.md
      - docs/internals/benchmarks.md
      - CONTRIBUTING.md
