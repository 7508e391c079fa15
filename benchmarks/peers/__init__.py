"""One module for each job queue, set up for the current trial. It has:

enqueue(numbers)    enqueue one job for each number, with a commit for each
work(), COMMANDS    either run one worker until it is killed, or list its `python -m` commands
setup()             optional: prepare the database
bulk(numbers)       optional: the queue's bulk interface
prefill(numbers)    optional: a quick way to build a backlog, where `bulk` does not serve
wake(number, nth)   optional: send the nth event that this flow waits for
count_completed()   optional: how many of the trial's jobs the database holds as completed
count_nodes()       optional: how many of the worker's processes are ready
WORKS_IN_CALLER     optional: true if flows run in the process that enqueues them, with no worker
"""
