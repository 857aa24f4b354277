"""Runs a file's own script and tests, to learn what they call its kernels with.

That code was written for a real GPU and fails here in many ways: it checks made-up results, or
imports a reference library that is not installed. A rehearsal goes on regardless.

1. `script` runs the file as `__main__`, and then the test cases that `cases` selects. Tests go
   through the project's own pytest, with `pytest_plugin`.
2. `rewriting` changes each of the user's modules as it is imported, so that its statements and
   loops consult the `supervisor`. A statement that fails is skipped, and its names are bound to a
   `stub`. A loop that does much work and calls no new kernel is left.
3. `calls` follows each kernel call to the compile of its result. A frontend subclasses the tracker
   there, to see its own jit functions and compiles.
4. The tracker's listener is one of two. `reporter` sends each call to the daemon, in the form that
   `specializations` gives it, while `runner` reports the state of the run. `replay` stops at one
   call whose arguments could not be written down, to elaborate it.
"""
