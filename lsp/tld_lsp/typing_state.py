"""Tracks where the user is typing, so that errors from unfinished typing can be held back."""

from dataclasses import dataclass

from tld_lsp.text import Text

PAUSE_SECONDS = 1.0
_MOST_LINES = 3  # that one key can change, as Enter between brackets does


@dataclass(frozen=True)
class Typing:
    """The lines that the last keystroke changed."""

    lines: range  # in the present text
    explains_syntax: bool  # the text parsed before the typing began here


def after_edit(before: Text, after: Text, earlier: Typing | None) -> Typing | None:
    """Returns where the user is typing, or None for a large change such as a paste or a reload."""
    gone, lines = before.changed_in(after)
    if len(lines) > _MOST_LINES or len(gone) > _MOST_LINES:
        return None
    if earlier and lines.start in range(earlier.lines.start - 1, earlier.lines.stop + 1):
        return Typing(lines, earlier.explains_syntax or before.parses)
    # A syntax error that was there before this edit has been left behind.
    return Typing(lines, before.parses)
