"""Shows a spinner on a terminal while a command waits, or lines in a log, and errors so far."""

import sys
import threading
import time
from typing import Any

_DELAY_SECONDS = 0.2  # a quicker command does not even pay for importing rich
_ERROR_DELAY_SECONDS = 0.5  # a report that comes this soon tells of the error itself
_LOG_SECONDS = 60  # between two lines of progress, where there is no terminal


class Spinner:
    """Spins on stderr while its block runs, if that takes a noticeable time."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._status: Any = None
        self._timer = threading.Timer(_DELAY_SECONDS, self._show)
        self._lines: dict[str, threading.Timer] = {}
        self._logged_at = time.monotonic()

    def __enter__(self) -> "Spinner":
        if sys.stderr.isatty():
            self._timer.start()
        return self

    def __exit__(self, *_: object) -> None:
        for timer in (self._timer, *self._lines.values()):
            timer.cancel()
            if timer.is_alive():
                timer.join()
        if self._status:
            self._status.stop()

    def update(self, text: str) -> None:
        self._text = text
        if self._status:
            from rich.text import Text

            self._status.update(Text(text))
        elif time.monotonic() - self._logged_at > _LOG_SECONDS:
            self._logged_at = time.monotonic()
            print(text, file=sys.stderr)

    def print_unless_done_soon(self, line: str) -> None:
        """Prints a line to stderr, once, unless the wait is about to end."""
        if line not in self._lines:
            # While the spinner is up, `sys.stderr` is one that prints above it.
            timer = threading.Timer(_ERROR_DELAY_SECONDS, lambda: print(line, file=sys.stderr))
            self._lines[line] = timer
            timer.start()

    def _show(self) -> None:
        from rich.console import Console
        from rich.text import Text

        self._status = Console(stderr=True).status(Text(self._text))
        self._status.start()
