"""Where the user is typing, so that what unfinished typing explains can wait."""

from dataclasses import dataclass

from tld_lsp.text import Text

PAUSE_SECONDS = 1.0
_MOST_LINES = 3  # that a key changes: Enter between brackets makes that many


@dataclass(frozen=True)
class Typing:
    lines: range  # in the present text
    explains_syntax: bool


def after_edit(before: Text, after: Text, earlier: Typing | None) -> Typing | None:
    """None for a change that is too large for a key, such as a paste or a reload."""
    gone, lines = before.changed_in(after)
    if len(lines) > _MOST_LINES or len(gone) > _MOST_LINES:
        return None
    if earlier and lines.start in range(earlier.lines.start - 1, earlier.lines.stop + 1):
        return Typing(lines, earlier.explains_syntax or before.parses)
    # A syntax error that was there before this edit has been left behind.
    return Typing(lines, before.parses)
