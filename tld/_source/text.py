"""Decodes source text and splits it into lines as Python does."""

import io
import re
import tokenize

from tld._protocol.model import Replacement

LINE_END = re.compile(r"\r\n|\r|\n")  # `splitlines` would also split at a form feed


def lines_of(data: bytes) -> list[str]:
    """Returns a file's lines, decoded by its encoding comment. Invalid bytes are replaced."""
    try:
        encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
        text = data.decode(encoding, errors="replace")
    except (SyntaxError, LookupError):
        text = data.decode("utf-8-sig", errors="replace")
    return LINE_END.split(text)


def replaced(data: bytes, replacements: list[Replacement]) -> bytes:
    """Returns a file's bytes with the replacements made. They must not overlap."""
    encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
    lines = lines_of(data)
    for line, column, end_column, text in sorted(replacements, reverse=True):
        lines[line - 1] = lines[line - 1][: column - 1] + text + lines[line - 1][end_column - 1 :]
    return "\n".join(lines).encode(encoding)


def read_lines(path: str) -> list[str]:
    """Returns the lines of a file on disk, or none if it cannot be read."""
    try:
        with open(path.encode(errors="surrogateescape"), "rb") as file:
            return lines_of(file.read())
    except OSError:
        return []


def split_comment(line: str) -> tuple[str, str]:
    """Splits one line into its code and its comment."""
    try:
        for token in tokenize.generate_tokens(io.StringIO(line).readline):
            if token.type == tokenize.COMMENT:
                return line[: token.start[1]].rstrip(), token.string
    except (tokenize.TokenError, SyntaxError):
        pass  # the statement goes on over more lines
    return line.rstrip(), ""
