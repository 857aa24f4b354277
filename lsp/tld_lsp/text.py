"""Holds one version of a file's text, and finds its lines in another version."""

import ast
import difflib
import io
import tokenize
import warnings
from functools import cached_property

from tld._protocol import fingerprints
from tld._source.text import LINE_END, read_lines

_MAX_DIFF_LINES = 2000
_NO_TREE = ast.Module([], [])


class Text:
    """One version of a file. Lines count from 1."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._matched_digest = ""  # of the text that `_moved` maps to
        self._moved: dict[int, int] = {}

    @classmethod
    def on_disk(cls, path: str) -> "Text":
        return cls("\n".join(read_lines(path)))

    @cached_property
    def data(self) -> bytes:
        """Returns the bytes that the editor would save."""
        plain = self.source.encode(errors="replace")
        try:
            encoding, _ = tokenize.detect_encoding(io.BytesIO(plain).readline)
            return plain if encoding == "utf-8-sig" else self.source.encode(encoding, "replace")
        except (SyntaxError, LookupError, UnicodeError):
            return plain

    @cached_property
    def digest(self) -> str:
        return fingerprints.digest(self.data)

    @cached_property
    def lines(self) -> list[str]:
        return LINE_END.split(self.source)

    @cached_property
    def tree(self) -> ast.Module:
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.parse(self.data)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return _NO_TREE

    @property
    def parses(self) -> bool:
        return self.tree is not _NO_TREE

    @cached_property
    def _statements(self) -> dict[int, range]:
        """Maps each line to the lines of its statement, or of that statement's head."""
        spans = {}
        pending: list[ast.AST] = [self.tree]
        while pending:
            node = pending.pop()
            blocks = ("body", "orelse", "finalbody", "handlers", "cases")
            inner = [child for block in blocks for child in getattr(node, block, [])]
            pending += inner
            if isinstance(node, ast.stmt):
                first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
                last = node.end_lineno or first
                if body := getattr(node, "body", None):
                    last = max(body[0].lineno - 1, node.lineno)
                    while last > node.lineno and self.line(last).strip()[:1] in ("", "#", "@"):
                        last -= 1
                span = range(first, last + 1)
                spans.update(dict.fromkeys(span, span))
        return spans

    def line(self, number: int) -> str:
        return self.lines[number - 1] if 0 < number <= len(self.lines) else ""

    def statement_at(self, line: int) -> range:
        """Returns the lines of the statement at a line, or of its head if it has a body."""
        return self._statements.get(line, range(line, line + 1))

    def macro_at(self, line: int) -> str:
        """Returns the name of the innermost macro that holds a line, or an empty string."""
        functions = (node for node in ast.walk(self.tree) if isinstance(node, ast.FunctionDef))
        names = [
            function.name
            for function in functions
            if function.lineno <= line <= (function.end_lineno or 0)
            and any("macro" in ast.unparse(decorator) for decorator in function.decorator_list)
        ]
        return names[-1] if names else ""

    def changed_in(self, other: "Text") -> tuple[range, range]:
        """Returns the span of lines that differ, in this text and in `other`."""
        head, tail = _common_ends(self.lines, other.lines)
        here, there = (range(head + 1, len(text.lines) - tail + 1) for text in (self, other))
        return here, there

    def line_in(self, other: "Text", line: int) -> int | None:
        """Returns where a line is in `other`, edited or not, or None if it is gone."""
        if other is self or other.digest == self.digest:
            return line
        if self._matched_digest != other.digest:
            self._matched_digest, self._moved = other.digest, _match(self.lines, other.lines)
        return self._moved.get(line)

    def nearest_in(self, other: "Text", line: int) -> int:
        """Returns where a line is in `other`, or if it is gone, where the line above it is."""
        return next(filter(None, (self.line_in(other, n) for n in range(line, 0, -1))), 1)

    def is_intact_in(self, other: "Text", first: int, last: int) -> bool:
        """Returns whether these lines are in `other` unchanged, though they may have moved."""
        start = self.line_in(other, first)
        own = self.lines[first - 1 : last]
        return start is not None and own == other.lines[start - 1 :][: len(own)]


def _common_ends(old: list[str], new: list[str]) -> tuple[int, int]:
    """Returns how many lines two texts share at their start, and how many at their end."""
    shorter = min(len(old), len(new))
    head = next((n for n in range(shorter) if old[n] != new[n]), shorter)
    tail = next((n for n in range(shorter - head) if old[-1 - n] != new[-1 - n]), shorter - head)
    return head, tail


def _match(old: list[str], new: list[str]) -> dict[int, int]:
    """Maps each old line number to its new one, leaving out the lines that are gone."""
    head, tail = _common_ends(old, new)
    moved = {n: n for n in range(1, head + 1)}
    moved |= {len(old) - n: len(new) - n for n in range(tail)}
    before = [line.strip() for line in old[head : len(old) - tail]]
    after = [line.strip() for line in new[head : len(new) - tail]]
    matcher = difflib.SequenceMatcher(None, before, after, autojunk=len(after) > _MAX_DIFF_LINES)
    for _, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        pairs = zip(range(old_start, old_end), range(new_start, new_end), strict=False)
        moved |= {head + was + 1: head + now + 1 for was, now in pairs}
    return moved
