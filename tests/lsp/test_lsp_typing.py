"""Some diagnostics wait while the user types. Each key's results come before the next key."""

import pytest

from tld._protocol.editing import Checking, Extent, KernelUpdate
from tld._protocol.model import Diagnostic, Stage
from tld._source.discovery import read_source
from tld_lsp.diagnostics import Publisher
from tld_lsp.documents import Documents

PATH = "/kernels/k.py"
HEAD = "@T.prim_func\ndef k():\n    first\n"
TAIL = "\n    second\n    third\n    last\n"
KNOWN = {"@T.prim_func", "def k():", "first", "second", "third", "last", "if last:", "third()", ""}


class Typist:
    """A line that is not among the known ones is an error, of which only the first is found."""

    def __init__(self, text):
        self.documents, self.history, self.version = Documents(), [[]], 0
        self.publisher = Publisher(self.documents, self._note)
        self.document = self.documents.put(f"file://{PATH}", 0, text)
        self._check()

    def set(self, text):
        self.version += 1
        self.documents.edit(self.document, self.version, text)
        self._check()

    def type(self, after, keys):
        head, _, tail = self.document.text.source.partition(after)
        for count in range(1, len(keys) + 1):
            self.set(head + after + keys[:count] + tail)

    def pause(self):
        self.document.typing = None
        self.publisher.publish()

    def _note(self, params):
        if (shown := [each.message for each in params.diagnostics]) != self.history[-1]:
            self.history.append(shown)

    def _check(self):
        text, analysis = self.document.text, self.document.analysis
        source = read_source(PATH, text.data)
        own = [error(each.position.line, "syntax", "syntax") for each in source.findings]
        extent = Extent("k", 2, 1, len(text.lines))
        analysis.expect_check()
        analysis.begin(Checking(PATH, text.digest, own, [extent], not own), text, lambda _: text)
        if not own:
            lines = enumerate(map(str.strip, text.lines), 1)
            found = [error(n, "elaboration", line) for n, line in lines if line not in KNOWN][:1]
            update = KernelUpdate(
                PATH, "k", {}, [found, [], [], []], Stage.DRY_RUN, bool(found), []
            )
            analysis.accept(update, lambda _: text)
        analysis.end([], lambda _: text)
        self.publisher.publish()


def error(line, code, message):
    return Diagnostic(PATH, line, 0, line, 0, "error", code, message)


@pytest.mark.parametrize("standing", ["", "    wrong\n"])
def test_correct_lines_change_nothing_on_the_way(standing):
    typist = Typist(HEAD + TAIL + standing)
    before = list(typist.history)
    typist.type("first\n", "    if last:\n        third()\n    second")
    typist.pause()
    assert typist.history == before


@pytest.mark.parametrize(("keys", "message"), [("    wrong", "wrong"), ("    (", "syntax")])
def test_a_mistake_shows_after_a_pause_or_an_edit_elsewhere(keys, message):
    for go_on in (Typist.pause, lambda typist: typist.type("last", "  ")):
        typist = Typist(HEAD + TAIL)
        typist.type("first\n", keys)
        assert typist.history == [[]]
        go_on(typist)
        assert typist.history == [[], [message]]


def test_a_mended_error_goes_at_once_and_the_next_one_comes():
    typist = Typist(HEAD + "    secon" + TAIL + "    wrong\n")
    typist.type("    secon", "d")
    assert typist.history == [[], ["secon"], ["wrong"]]


def test_a_paste_is_not_typing():
    typist = Typist(HEAD + TAIL)
    typist.set(HEAD + "    last\n" * 4 + "    wrong" + TAIL)
    assert typist.history == [[], ["wrong"]]
