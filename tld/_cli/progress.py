"""A spinner on a terminal, for a wait long enough to notice."""

import sys
import threading
from typing import Any

_DELAY_SECONDS = 0.2  # a quicker command does not even pay for importing rich


class Spinner:
    def __init__(self, text: str) -> None:
        self._text = text
        self._status: Any = None
        self._timer = threading.Timer(_DELAY_SECONDS, self._show)

    def __enter__(self) -> "Spinner":
        if sys.stderr.isatty():
            self._timer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()
        if self._timer.is_alive():
            self._timer.join()
        if self._status:
            self._status.stop()

    def update(self, text: str) -> None:
        self._text = text
        if self._status:
            from rich.text import Text

            self._status.update(Text(text))

    def _show(self) -> None:
        from rich.console import Console
        from rich.text import Text

        self._status = Console(stderr=True).status(Text(self._text))
        self._status.start()
