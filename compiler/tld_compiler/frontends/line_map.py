"""Maps the lines of generated code to statements, for code generators that write no `#line`.

The frontend generates the code a second time with a marker call beside each statement. The markers
tell it where each line of that second text comes from, and may change the text a little.
"""

import difflib


def align(marked_lines: list[str], tags: list[int], lines: list[str]) -> list[int]:
    """Gives each of `lines` the tag of its counterpart in `marked_lines`, or 0 if it has none."""
    if marked_lines == lines:
        return tags
    aligned = [0] * len(lines)
    matcher = difflib.SequenceMatcher(None, marked_lines, lines)
    for marked_start, start, size in matcher.get_matching_blocks():
        aligned[start : start + size] = tags[marked_start : marked_start + size]
    return aligned
