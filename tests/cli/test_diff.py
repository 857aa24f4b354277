"""`tld diff` compares like with like, and calls nothing mended that is only hidden."""

import pytest

from harness import IMPORTS, commit, scale_kernel
from tld._cli.diff import changes
from tld._protocol.model import KernelReport
from tld._protocol.requests import Report


def changes_in(found):
    return [(one["change"], (one["after"] or one["before"])["args"]) for one in found["kernels"]]


def test_a_recorded_call_counts_on_both_sides(scripted):
    kernel = scale_kernel(parameters="n, factor=2", factor="factor")
    path = scripted.write("k.py", f"{IMPORTS}# tld: n=128{kernel}")
    commit(scripted)
    scripted.python(f"""
        from tld._client import connection
        from tld._protocol.model import Specialization
        from tld._protocol.requests import Fetch, Fetched
        call = Specialization("recorded", {{"n": "512"}})
        connection.ask(Fetch(connection.current_context(), "{path}", "scale", call), Fetched)
    """)

    clean = scripted.json("diff")
    scripted.edit(path, "factor=2", "factor=3")

    assert (clean["kernels"], clean["unchanged"]) == ([], 2)
    assert changes_in(scripted.json("diff")) == [
        ("changed", {"n": "128", "factor": "3"}),
        ("changed", {"n": "512", "factor": "3"}),
    ]


def test_specializations_are_paired_only_if_they_take_the_same_tensors():
    def report(*calls):
        kernels = [
            KernelReport("k.py", "k", "built", {"n": n, "stages": stages}, target="sm_90a")
            for n, stages in calls
        ]
        return Report(
            [
                one._replace(call=str(one.args), tensors=one.args["n"], code=str(one.args))
                for one in kernels
            ],
            [],
        )

    compared = changes.compare(
        report(("64", "2"), ("128", "2")), report(("512", "2"), ("128", "3"))
    )

    assert [(change.kind, change.kernel.args["n"]) for change in compared.changed] == [
        ("changed", "128"),
        ("removed", "64"),
        ("added", "512"),
    ]


@pytest.mark.parametrize(
    ("edited", "status", "mended"),
    [("pass", 0, ["data-race"]), ("T.race_misspelt()", 1, []), ("T.race(", 1, [])],
)
def test_a_warning_that_an_error_hides_is_not_mended(scripted, edited, status, mended):
    scripted.write("k.py", IMPORTS + scale_kernel().replace("for i", "T.race()\n            for i"))
    commit(scripted)
    scripted.edit("k.py", "T.race()", edited)
    found = scripted.json("diff", status=status)["mended_diagnostics"]
    assert [one["code"] for one in found] == mended


def test_an_old_error_that_spreads_to_another_specialization_fails(scripted):
    kernel = scale_kernel(parameters="n", factor="(1 / (n // 200))")
    scripted.write("k.py", f"{IMPORTS}# tld: n=sweep(128, 256){kernel}")
    commit(scripted)
    scripted.edit("k.py", "200", "300")
    assert "k.py:scale(n=256), now fails" in scripted.here("diff", status=1).stdout
