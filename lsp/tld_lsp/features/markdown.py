"""Writes Markdown in which a user's text is never read as markup."""

import re

from tld._rendering import backticks_around, printable

_MAX_WIDTH = 240
_MARKUP = re.compile(
    r"^(?P<fence>```+)\w*\n(?P<block>(?s:.*?))\n(?P=fence)$"
    r"|(?P<ticks>`+)(?P<code>.+?)(?P=ticks)|\*+",
    re.MULTILINE,
)


def code(text: str) -> str:
    line = _clipped(" ".join(printable(text).split("\n"))) or " "
    ticks = backticks_around(line, 1)
    padding = " " if len(ticks) > 1 else ""
    return f"{ticks}{padding}{line}{padding}{ticks}"


def block(text: str, language: str, max_lines: int) -> str:
    lines = [_clipped(line) for line in printable(text).strip("\n").split("\n")]
    if len(lines) > max_lines + 1:
        lines[max_lines:] = [f"... {len(lines) - max_lines} more lines"]
    body = "\n".join(lines)
    fence = backticks_around(body, 3)
    return f"{fence}{language}\n{body}\n{fence}"


def plain(text: str) -> str:
    """Strips the markup that hovers use, for an editor that shows no Markdown."""

    def bare(found: re.Match[str]) -> str:
        return found["block"] or (found["code"] or "").strip()

    return _MARKUP.sub(bare, text)


def _clipped(line: str) -> str:
    return line if len(line) <= _MAX_WIDTH else line[:_MAX_WIDTH] + " ..."
