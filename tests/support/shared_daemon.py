"""Starts the real daemon for many tests to share. It verifies a library only when asked to.

An idle daemon compiles each fast build again with whole nvcc. Here that would double the cost of
most tests' builds, and put one test's jobs into another's counters.
"""

import os
from unittest import mock

from tld._daemon import lifecycle
from tld._daemon.stages import verification

if os.fork() == 0:
    ready = os.dup(1)  # whoever started it reads until it listens
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    with mock.patch.object(verification, "_QUIET_SECONDS", 24 * 60 * 60):
        lifecycle.serve_all(ready)
