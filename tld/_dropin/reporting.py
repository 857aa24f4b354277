"""Shows diagnostics to a program's user, on its exceptions and on stderr."""

import builtins
import contextlib
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Hashable

from tld import _paths, _rendering
from tld._dropin import kernel_functions, run_summary
from tld._protocol.jobs import CompilerWarning
from tld._protocol.model import Diagnostic, Finding
from tld._protocol.remote import Notice
from tld._source.text import read_lines
from tld_compiler.frontends.tilelang.private import wording

_shown: set[Hashable] = set()


def attach(error: Exception, diagnostics: list[Diagnostic]) -> Exception:
    """Adds diagnostics to an exception, as notes and as its attribute `diagnostics`."""
    vars(error)["diagnostics"] = [_rendering.as_json(diagnostic) for diagnostic in diagnostics]
    for diagnostic in diagnostics:
        error.add_note(f"\n{_rendering.as_text(diagnostic)}")
    return error


def locate(error: Exception, kernel: str) -> None:
    """Attaches a diagnostic to an error in a kernel's own Python, which runs in the program."""
    frames = [
        step
        for step in traceback.walk_tb(error.__traceback__)
        if kernel_functions.is_user_frame(step[0])
    ]
    if not frames or hasattr(error, "diagnostics"):
        return
    frame, line = frames[-1]
    file = _paths.absolute(frame.f_code.co_filename)
    text = "".join(read_lines(file)[line - 1 : line]).rstrip()
    place = (file, line, len(text) - len(text.lstrip()) + 1, line, len(text) + 1)
    message = wording.plain(f"{type(error).__name__}: {error}")
    notes = wording.with_advice(Finding("elaboration", message), error).notes
    attach(error, [Diagnostic(*place, "error", "elaboration", message, kernel, notes=notes)])


def warn(diagnostics: list[Diagnostic]) -> None:
    """Prints diagnostics, once for each place, however many specializations share it."""
    for diagnostic in diagnostics:
        if diagnostic.severity != "info":
            _say_once(
                (diagnostic.file, diagnostic.line, diagnostic.code), _rendering.as_text(diagnostic)
            )


def repeat_compiler_warnings(compiler_warnings: list[CompilerWarning]) -> None:
    """Sends each of TileLang's warnings where it would have gone had TileLang compiled here."""
    for channel, message in compiler_warnings:
        if channel.startswith("tilelang"):
            logging.getLogger(channel).warning("%s", message)
        elif channel:
            warnings.warn(message, getattr(builtins, channel, UserWarning), stacklevel=2)
        elif message:
            with contextlib.suppress(OSError):
                os.write(2, message.encode(errors="replace"))


def print_notice(reply: object) -> None:
    """Prints a reply of the daemon's if it is a notice that has not been printed yet."""
    if isinstance(reply, Notice):
        _say_once(reply, f"tld: {_rendering.printable(reply.message)}")


def _say_once(subject: Hashable, text: str) -> None:
    if subject not in _shown:
        _shown.add(subject)
        print(text, file=sys.stderr)
        run_summary.note_warning(text)
