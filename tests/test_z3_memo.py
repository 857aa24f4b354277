"""The stand-in for Z3, called by a small library in place of TVM's, and then under the daemon."""

import ctypes
import multiprocessing
import os
import random
import re
import signal
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from harness import IMPORTS, scale_kernel
from tld_compiler.z3_memo import memo as memo_module
from tld_compiler.z3_memo.api import FUNCTIONS
from tld_compiler.z3_memo.memo import Memo

Z3 = Path(find_spec("z3").origin).parent
UNSAT, UNKNOWN, SAT = 0xFFFFFFFF, 0, 1


def build_caller(folder, names, extra=""):
    """Each `call_X` calls X as a compiler's library would."""
    parameters = ", ".join(f"long {letter}" for letter in "abcdefgh")
    source = "".join(
        f"long {name}(); long call_{name}({parameters}) {{ return {name}(a,b,c,d,e,f,g,h); }}\n"
        for name in names
    )
    path = str(folder / "caller.so")
    linking = [f"-L{Z3}/lib", f"-Wl,-rpath,{Z3}/lib", "-lz3"]
    command = ["gcc", "-std=c11", "-shared", "-fPIC", "-x", "c", "-", "-o", path, *linking]
    subprocess.run(command, input=source + extra, text=True, check=True)
    return ctypes.CDLL(path)


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    return build_caller(tmp_path_factory.mktemp("z3"), [each.name for each in FUNCTIONS])


@pytest.fixture
def memo(caller, tmp_path):
    return loaded_memo(caller, tmp_path)


def loaded_memo(caller, folder, cxx="g++"):
    memo = Memo(caller._name, [cxx], str(folder))
    memo.load()
    return memo


class Prover:
    """One context and solver. `prover.mk_add(...)` calls Z3_mk_add in it."""

    def __init__(self, caller):
        self.caller, self.context = caller, 0
        self.context = self._call("mk_context_rc", self._call("mk_config"))
        self.set_error_handler(0)
        self.integer = self.keep(self.mk_int_sort())
        self.solver = self.mk_solver()
        self.solver_inc_ref(self.solver)

    def __getattr__(self, name):
        return lambda *arguments: self._call(name, self.context, *arguments)

    def _call(self, name, *arguments):
        function = self.caller[f"call_Z3_{name}"]
        function.restype = ctypes.c_long
        return function(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments))

    def keep(self, term):
        self.inc_ref(term)
        return term

    def variable(self, name):
        return self.keep(self.mk_const(self.mk_string_symbol(name.encode()), self.integer))

    def number(self, value):
        return self.keep(self.mk_int64(value, self.integer))

    def sum(self, *terms):
        return self.keep(self.mk_add(len(terms), (ctypes.c_long * len(terms))(*terms)))

    def require(self, relation, left, right):
        self.solver_assert(self.solver, self.keep(getattr(self, f"mk_{relation}")(left, right)))

    def check(self):
        return self.solver_check(self.solver) & 0xFFFFFFFF

    def value_of(self, term):
        model, value, number = self.solver_get_model(self.solver), ctypes.c_long(), ctypes.c_long()
        self.model_inc_ref(model)
        assert self.model_eval(model, term, 1, ctypes.byref(value)) & 0xFF
        assert self.get_numeral_int64(self.keep(value.value), ctypes.byref(number)) & 0xFF
        return number.value


def in_worker(work, memo=None):
    """What `work` returned and the memo logged, or else how the worker ended."""

    def run():
        os.setpgid(0, 0)
        logs = []
        if memo:
            with memo.answering(lambda log: logs.append(log.message)):
                result = work()
        sender.send((result if memo else work(), "".join(logs)))

    receiver, sender = multiprocessing.Pipe(duplex=False)
    worker = multiprocessing.get_context("fork").Process(target=run)
    worker.start()
    worker.join()
    return receiver.recv() if receiver.poll() else worker.exitcode


def solve(caller, *totals):
    """For each total, the x in `x + x = total`."""
    prover, found = Prover(caller), []
    x = prover.variable("x")
    for total in totals:
        prover.solver_push(prover.solver)
        prover.require("eq", prover.sum(x, x), prover.number(total))
        found.append(prover.value_of(x) if (verdict := prover.check()) == SAT else hex(verdict))
        prover.solver_pop(prover.solver, 1)
    prover.del_context()
    return found


def test_the_description_of_each_function_is_that_of_z3s_headers():
    headers = "".join(path.read_text() for path in (Z3 / "include").glob("z3*.h"))
    kinds = {"void": "v", "bool": "b", "Z3_string": "s", "int64_t": "l", "uint64_t": "l"}
    kinds |= {"Z3_error_handler": "l", "int64_t*": "L", "Z3_ast*": "O", "Z3_ast[]": "a"}
    numbers = "int unsigned Z3_lbool Z3_error_code Z3_sort_kind Z3_ast_kind Z3_ast_print_mode"
    kinds |= dict.fromkeys(numbers.split(), "u")

    def kind_of(parameter):
        return kinds.get(parameter.split()[0].strip("*") + re.sub(r"[\w\s]", "", parameter), "o")

    declarations = re.findall(r"\b(\w+)\s+Z3_API\s+(\w+)\(([^)]*)\)", headers)
    declared = {name: (returned, parameters) for returned, name, parameters in declarations}
    for name, result, arguments in FUNCTIONS:
        returned, parameters = declared[name]
        first, *rest = parameters.split(",")
        assert (result == "-") == (first.split()[0] != "Z3_context"), name
        if result != "-":
            expected = kind_of(returned), "".join(map(kind_of, rest))
            assert (result.replace("r", "v"), arguments) == expected, name
        assert (result == "r") == name.endswith("_ref")


def test_a_repeated_history_needs_no_z3_and_one_that_branches_off_is_replayed(caller, memo):
    def run(*totals):
        found, log = in_worker(lambda: solve(caller, *totals), memo)
        return found, log.endswith("remembered for 1 of 1 contexts")

    assert run(10, 7) == ([5, hex(UNSAT)], False)
    assert run(10, 7) == ([5, hex(UNSAT)], True)
    assert run(10) == ([5], True)
    assert run(10, -8) == ([5, -4], False)
    assert run(10 + (1 << 32)) == ([5 + (1 << 31)], False)
    assert run(10, 7) == ([5, hex(UNSAT)], True)


def random_questions(caller, seeds):
    prover, answers = Prover(caller), []
    terms = [prover.variable(name) for name in ("i", "i_10", "i_11")]
    for seed in seeds:
        draw = random.Random(seed)
        terms.append(prover.sum(*draw.sample(terms, 2), prover.number(draw.randint(-9, 9))))
        prover.require(draw.choice(["lt", "ge", "eq"]), *draw.sample(terms, 2))
        answers.append(prover.value_of(terms[-1]) if prover.check() == SAT else None)
    prover.del_context()
    return answers


def test_histories_that_share_their_beginnings_get_the_answers_of_plain_z3(caller, memo):
    draw = random.Random(0)
    histories = [draw.choices(range(3), k=draw.randint(1, 6)) for _ in range(60)]

    def ask():
        return [random_questions(caller, seeds) for seeds in histories]

    expected, _ = in_worker(ask)
    assert len(set(map(tuple, expected))) > 10
    assert in_worker(ask, memo)[0] == expected
    assert in_worker(ask, memo) == (expected, "Z3's answers were remembered for 60 of 60 contexts")


def test_an_error_or_a_text_comes_from_z3_every_time(caller, memo):
    def mix_sorts():
        prover = Prover(caller)
        return prover.mk_not(prover.number(1)), prover.get_error_code() & 0xFF

    def print_sum():
        prover = Prover(caller)
        total = prover.sum(prover.variable("x"), prover.number(2))
        return ctypes.string_at(prover.ast_to_string(total))

    refusal, _ = in_worker(mix_sorts)
    assert refusal[1] != 0
    for _ in range(2):
        assert in_worker(mix_sorts, memo)[0] == refusal
        assert in_worker(print_sum, memo)[0] == b"(+ x 2)"


def test_a_context_from_before_the_memo_is_left_to_z3(caller, memo):
    prover = Prover(caller)
    prover.require("lt", prover.number(2), prover.number(1))
    assert in_worker(prover.check, memo) == (UNSAT, "")


def test_an_answer_that_does_not_repeat_ends_the_worker_and_the_memo(caller, memo):
    def with_z3_starved():
        caller.Z3_global_param_set(b"rlimit", b"1")
        return solve(caller, 10, 12)

    in_worker(lambda: solve(caller, 10), memo)
    assert in_worker(with_z3_starved, memo) == -signal.SIGKILL
    found, log = in_worker(with_z3_starved, memo)
    assert found == [hex(UNKNOWN)] * 2
    assert "no longer remembered" in log


def test_a_full_tree_still_answers_and_gives_way_to_an_empty_one(caller, tmp_path, monkeypatch):
    monkeypatch.setattr(memo_module, "_TREE_BYTES", 8192)
    memo = loaded_memo(caller, tmp_path)

    def is_remembered_next_time():
        assert in_worker(lambda: solve(caller, 500), memo)[0] == [250]
        return "1 of 1" in in_worker(lambda: solve(caller, 500), memo)[1]

    for _ in range(2):
        assert in_worker(lambda: solve(caller, *range(0, 100, 2)), memo)[0] == list(range(50))
    assert not is_remembered_next_time()
    memo.make_room()
    assert is_remembered_next_time()


@pytest.mark.parametrize(
    ("names", "extra", "problem"),
    [
        (["Z3_mk_true", "Z3_simplify"], "", "it cannot stand in for Z3_simplify"),
        (["Z3_mk_not"], "long Z3_mk_or(), (*p)() = Z3_mk_or;", "it cannot stand in for Z3_mk_or"),
        (["getpid"], "", "this compiler loads no Z3"),
    ],
)
def test_a_library_with_another_way_to_z3_gets_no_memo(tmp_path, names, extra, problem):
    assert loaded_memo(build_caller(tmp_path, names, extra), tmp_path).problem == problem


def test_another_z3_or_a_failing_compiler_means_plain_z3(caller, tmp_path, monkeypatch):
    memo = loaded_memo(caller, tmp_path, cxx="false")
    assert memo.problem.startswith("its library was not built")
    assert in_worker(lambda: solve(caller, 4), memo) == ([2], "")

    monkeypatch.setattr(memo_module, "TESTED_Z3", "4.0.0")
    assert loaded_memo(caller, tmp_path).problem.startswith("it has not been tested with Z3 4.1")


@pytest.mark.newest
def test_an_edit_is_lowered_without_z3_to_the_same_cuda_unless_the_setting_says(own_workspace):
    workspace = own_workspace

    def cuda_with(constant):
        workspace.write("kernel.py", IMPORTS + scale_kernel(factor=constant))
        return workspace.here("inspect", "kernel.py", "--stage", "cuda").stdout

    def spared():
        logs = workspace.here("logs").stdout
        return [some == every for some, every in re.findall(r"for (\d+) of (\d+) contexts", logs)]

    cuda_with(3.0)
    remembered = cuda_with(5.0)
    assert "z3 memo    on" in workspace.here("doctor").stdout
    assert spared() == [False, True]

    workspace.write("tld.toml", "z3-memo = false")
    workspace.here("cache", "clear")
    assert cuda_with(5.0) == remembered
    assert "off: the settings say z3-memo = false" in workspace.here("doctor").stdout
    assert len(spared()) == 2


def test_user_code_has_no_shared_memory(workspace):
    probe = "assert ' rw-s ' not in open('/proc/self/maps').read()\n"
    workspace.write("kernel.py", IMPORTS + probe + scale_kernel())
    assert "1 built" in workspace.here("build", "kernel.py").stdout
