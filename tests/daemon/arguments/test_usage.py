"""The daemon finds the tests that lead to a kernel, and selects which of their cases to run."""

from collections import Counter

import pytest

from tld._protocol.rehearsal import RehearsalGoal
from tld._source.usage import Definition, ModuleText, UsageGraph
from tld_compiler.user_code.rehearsal.cases import Case, select_cases

KERNEL = {"lib/impl.py": "def kernel(): ...\nclass Op:\n    def run(self): kernel()"}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            {"t.py": "from lib.impl import Op as O\ndef test_a(): O()\ndef test_b(): ..."},
            ["test_a"],
        ),
        ({"t.py": "import lib\nclass TestA:\n    def test(self): lib.Op()"}, ["TestA"]),
        (
            {
                "api.py": "from lib.impl import *\nGO = {'a': Op}",
                "t.py": "import api\ndef test_a(): api.GO",
            },
            ["test_a"],
        ),
        (
            {"conftest.py": "from lib import Op\ndef op(): Op()", "t.py": "def test_a(op): ..."},
            ["test_a"],
        ),
        (
            {
                "lib/ops.py": "from .impl import Op\n@custom_op('lib::go')\ndef _go(): Op()",
                "t.py": "import lib\ndef test_a(): torch.ops.lib.go()",
            },
            ["test_a"],
        ),
        ({"t.py": "from lib import Op\nif __name__ == '__main__': Op()"}, [""]),
        ({"t.py": "import other\ndef test_a(): other.kernel()"}, []),
        ({"t.py": "import lib\ndef kernel(): ...\ndef test_a(): kernel()"}, []),
        ({"t.py": "from lib import Op\ndef test_a(: Op()"}, []),
    ],
)
def test_names_lead_to_tests(files, expected):
    texts = {f"/project/{name}": text for name, text in (KERNEL | files).items()}
    usage = UsageGraph({path: ModuleText(path, text.encode()) for path, text in texts.items()})
    drivers = usage.drivers_of(Definition("/project/lib/impl.py", "kernel"))
    assert [driver.name for driver in drivers] == expected


def run(goal, reaches):
    cases = [
        Case("t.py", f"{test}[{n}]", test, False) for test in ("a", "b", "c") for n in range(40)
    ]
    calls, ran = Counter(), []
    for case in select_cases(cases, goal, calls, fatal=[]):
        ran.append(case.id)
        calls.update(reaches(case.id))
    return ran


def test_cases_stop_once_each_kernel_has_enough():
    goal = RehearsalGoal("k.py", {"a": ["one"], "b": ["one", "two"]})
    ran = run(goal, lambda case: ["two"] if case in ("b[19]", "b[9]") else ["one"])
    assert ran == ["a[0]", "b[0]", "b[39]", "b[19]"]


def test_a_kernel_that_is_never_reached_costs_a_bounded_number_of_cases():
    assert len(run(RehearsalGoal("k.py", {"a": ["one"]}), lambda case: [])) == 16


def test_a_kernel_that_no_name_leads_to_has_the_tests_that_are_named_after_its_file():
    names = ("rms_norm_kernel.py", "test_norm.py", "test_kernel.py")
    usage = UsageGraph(
        {f"/p/{name}": ModuleText(f"/p/{name}", b"def test_a(): ...") for name in names}
    )
    assert [*usage.namesakes_of("/p/rms_norm_kernel.py")] == [("/p/test_norm.py", "test_a")]
