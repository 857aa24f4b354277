"""The editor shows the right diagnostics when results and edits cross in rare orders."""

import pytest

from tld._protocol.editing import Checking, Extent, KernelUpdate
from tld._protocol.model import Diagnostic, Stage
from tld_lsp.diagnostics import Publisher
from tld_lsp.documents import Documents

PATH = "/kernels/k.py"


def error(line, message):
    return Diagnostic(PATH, line, 0, line, 0, "error", "elaboration", message)


@pytest.mark.parametrize("news", [[], ["bad directive"]])
def test_an_error_that_came_too_late_for_its_text_is_not_shown_for_the_next(news):
    documents, published = Documents(), []
    publisher = Publisher(documents, published.append)

    def type_in(version, name):
        return documents.put(f"file://{PATH}", version, f"@T.prim_func\ndef k():\n    {name}\n")

    def begin(text, own):
        analysis.expect_check()
        checking = Checking(PATH, text.digest, own, [Extent("k", 2, 1, 3)])
        analysis.begin(checking, text, lambda _: text)
        publisher.publish()

    def reject(text, name):
        found = [[error(3, name)], [], [], []]
        update = KernelUpdate(PATH, "k", {}, found, Stage.ELABORATE, True, [])
        analysis.accept(update, lambda _: text)
        publisher.publish()

    document = type_in(1, "first")
    analysis, first = document.analysis, document.text
    begin(first, [])
    second = type_in(2, "second").text
    reject(first, "first")
    begin(second, [error(1, message) for message in news])
    reject(second, "second")

    shown = [[each.message for each in params.diagnostics] for params in published]
    assert shown == [news] * bool(news) + [[*news, "second"]]
