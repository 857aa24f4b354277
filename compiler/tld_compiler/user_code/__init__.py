"""Runs the user's Python in a worker, and keeps track of everything that its result depends on.

`elaboration` has the two jobs. Both begin with `session`, which makes the worker look like the
client's process and confines it.

An `Elaborate` job imports the file, evaluates each task's `arguments`, and has the frontend call
the kernel to get its TIR. `binding` matches arguments to parameters, and `failures` turns an
exception into a finding. A `Rehearse` job runs the file's script and tests instead.

importing   imports the user's modules, and follows taint from one statement to the next
reads       the input log, and the hooks that note variables, the clock and random numbers
sandbox     observes the system calls of user code, and keeps it from doing harm
rehearsal   finds a kernel's arguments by running the code that calls it
guessing    makes arguments up where nothing calls a kernel

A result says three things about what it rests on. Its *inputs* have fingerprints, and it is reused
while they hold. After a *volatile read*, such as of the clock, it is elaborated again for each
request. After *pretence*, an answer that a real run might not get, it is checked but never served.
"""
