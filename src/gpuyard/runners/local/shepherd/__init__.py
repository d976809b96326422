"""The shepherd: a small program that runs attempts one at a time, and records how each one ended.

usage: python -I -S shepherd/__main__.py < SOCKET

The program begins as the starter, which forks a shepherd for each socket that the server sends it. Each
message on such a socket carries open files: a marshalled `ShepherdRequest`, the control FIFO, and the GPUs'
locks. gpuyard.jobs.spool describes the FIFO and the files that the shepherd writes. The shepherd answers only
if it could not start the job, with the reason.

A shepherd is a subreaper, so every process that a job starts stays its descendant, and an attempt ends only
when all of them have. Its launcher starts the job. Its parent, the guard, is a subreaper too, and kills those
processes if the shepherd dies. Both outlive the server. `gpuyard apply` finds running jobs by the command
line above, together with an open file named `control`.

The package imports nothing else of gpuyard's, and loads all of itself at the start, so an upgrade can't
change it under a job. It does not import `typing`, because a smaller process forks faster.
"""
