"""What only the analysis by names can do, and what only taint can. See `user_code.importing`."""

import pytest

from plain_workers import kernel, value_of

RUNS = "import builtins\nbuiltins.RAN = []\n"


def test_the_editor_leaves_out_statements_that_only_use_kernels(plain):
    driver = "N = 2\nresult = other()\nprint(result)\n"
    plain.write(
        "k.py", RUNS + kernel("N, RAN") + kernel("builtins.RAN.append(1)", name="other") + driver
    )
    assert plain.value() == (2, [1])
    plain.client["may_skip_statements"] = True
    result = plain.elaborate()
    assert value_of(result) == (2, [])
    assert result.unservable


@pytest.mark.parametrize(
    "change",
    ["TABLE['n'] = len(repr(other()))", "def fill():\n    TABLE['n'] = len(repr(other()))\nfill()"],
)
def test_the_editor_keeps_a_use_of_a_kernel_that_changes_what_is_wanted(plain, change):
    plain.client["may_skip_statements"] = True
    text = "TABLE = {'n': 0}" + kernel("TABLE['n']") + kernel("123", name="other") + change
    assert plain.value(text) == 3


def test_taint_follows_an_alias_that_names_do_not_show(plain):
    plain.write("config.py", "TABLE = {'n': 1}\ndef table(): return TABLE")
    change = "other = config.table()\nother['n'] = torch.ones(1, device='cuda').item()"
    text = "import config, torch\nfrom config import TABLE" + kernel("TABLE['n']") + change
    assert "the data of a tensor on the GPU" in plain.elaborate(text).unservable


def test_a_failed_statement_fails_only_the_kernels_that_use_it(plain):
    plain.write("k.py", "N = 1 / 0\nM = N + 1" + kernel("M") + kernel("2", name="other"))
    (error,) = plain.elaborate().findings
    assert (error.position.line, error.message) == (1, "ZeroDivisionError: division by zero")
    other = plain.elaborate(name="other")
    assert value_of(other) == 2
    assert other.import_failure.position.line == 1


def test_an_unsaved_buffer_is_imported_in_place_of_its_file(plain):
    helper = plain.write("helper.py", "N = 1")
    plain.client["overlays"] = {str(helper): b"N = 2"}
    assert plain.value("from helper import N" + kernel("N")) == 2
