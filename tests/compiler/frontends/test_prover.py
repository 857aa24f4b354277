"""The prover agrees with the real Z3. A small library calls it in place of TVM's."""

import ctypes
import multiprocessing
import os
import random
import re
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from tld._store.store import Store
from tld_compiler.frontends.fast_lowering import prover as prover_module
from tld_compiler.frontends.fast_lowering.answers import AnswerFile
from tld_compiler.frontends.fast_lowering.library import LibraryBuild
from tld_compiler.frontends.fast_lowering.linking import LoadedLibrary
from tld_compiler.frontends.fast_lowering.prover import Prover
from tld_compiler.frontends.fast_lowering.solving import Solving
from toolchain import load_fast_lowering, native_tools

Z3 = Path(find_spec("z3").origin).parent
UNSAT, UNKNOWN, SAT = -1, 0, 1
ROUNDS = int(os.environ.get("TLD_FUZZ_ROUNDS", "1"))
SOURCE = Path(prover_module.__file__).with_name("terms.h").read_text()
FUNCTIONS = dict(re.findall(r'X\((\w+), "(.*?)"\)', SOURCE))


def build_caller(folder, names):
    """Each `call_X` of this library calls X as a compiler's library would."""
    parameters = ", ".join(f"long {letter}" for letter in "abcdefgh")
    source = "".join(
        f"long {name}(); long call_{name}({parameters}) {{ return {name}(a,b,c,d,e,f,g,h); }}\n"
        for name in names
    )
    path = str(folder / "caller.so")
    linking = [f"-L{Z3}/lib", f"-Wl,-rpath,{Z3}/lib", "-lz3"]
    command = ["gcc", "-std=c11", "-shared", "-fPIC", "-x", "c", "-", "-o", path, *linking]
    subprocess.run(command, input=source, text=True, check=True)
    ctypes.CDLL(path)
    return LoadedLibrary(path, prover_module.PREFIXES)


class Bench:
    """Runs a function in a fork, with the prover on or with plain Z3."""

    def __init__(self, folder, store):
        self.caller = build_caller(folder, [f"Z3_{name}" for name in [*FUNCTIONS, "simplify"]])
        self.caller.make_writable()
        self.native = load_fast_lowering(store, folder)
        self.prover = Prover(self.native, self.caller)

    def solver(self, budget=100_000):
        return Solver(self.caller.functions, budget)

    def with_prover(self, work, answers="/dev/null/none"):
        """Returns the result and the prover's counts, or else the exit status."""

        def run():
            self.prover.switch_on(Solving(AnswerFile(str(answers), "")))
            return work(), self.prover.counts()

        return self.with_z3(run)

    def with_z3(self, work):
        receiver, sender = multiprocessing.Pipe(duplex=False)
        worker = multiprocessing.get_context("fork").Process(target=lambda: sender.send(work()))
        worker.start()
        sender.close()
        try:
            return receiver.recv()
        except EOFError:
            worker.join()
            return worker.exitcode


@pytest.fixture(scope="module")
def bench(tmp_path_factory, prebuilt):
    return Bench(tmp_path_factory.mktemp("prover"), prebuilt / "store")


class Solver:
    """A context and a solver, as TVM sets them up. `solver.mk_not(...)` calls Z3_mk_not in it."""

    def __init__(self, library, budget):
        self.library = library
        self.context = self._call("mk_context_rc", self._call("mk_config"))
        self.set_error_handler(0)
        self.integer = self.keep(self.mk_int_sort())
        self.handle = self.mk_solver()
        self.solver_inc_ref(self.handle)
        settings = self.mk_params()
        self.params_inc_ref(settings)
        self.params_set_uint(settings, self.mk_string_symbol(b"rlimit"), budget)
        self.solver_set_params(self.handle, settings)

    def __getattr__(self, name):
        return lambda *arguments: self._call(name, self.context, *arguments)

    def _call(self, name, *arguments):
        function = getattr(self.library, f"call_Z3_{name}")
        function.restype = ctypes.c_long
        return function(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments))

    def keep(self, term):
        self.inc_ref(term)
        return term

    def term(self, tree):
        """Takes a number, a variable's name, or a tuple of an operation and its operands."""
        if isinstance(tree, int):
            make = self.mk_int64 if tree < 1 << 63 else self.mk_unsigned_int64
            return self.keep(make(tree, self.integer))
        if isinstance(tree, str):
            return self.keep(self.mk_const(self.mk_string_symbol(tree.encode()), self.integer))
        name, *operands = tree
        if name == "int2bv":
            arguments = [operands[0], self.term(operands[1])]
        elif name == "bv2int":
            arguments = [self.term(operands[0]), operands[1]]
        else:
            arguments = list(map(self.term, operands))
        if FUNCTIONS.get(f"mk_{name}") == "a":
            arguments = [len(arguments), (ctypes.c_long * len(arguments))(*arguments)]
        return self.keep(getattr(self, f"mk_{name}")(*arguments))

    def require(self, *facts):
        for fact in facts:
            self.solver_assert(self.handle, self.term(fact))

    def check(self, assumption=None):
        if assumption is None:
            return ctypes.c_int(self.solver_check(self.handle)).value
        terms = (ctypes.c_long * 1)(self.term(assumption))
        return ctypes.c_int(self.solver_check_assumptions(self.handle, 1, terms)).value

    def value_of(self, tree):
        model, value, number = self.solver_get_model(self.handle), ctypes.c_long(), ctypes.c_long()
        self.model_inc_ref(model)
        assert self.model_eval(model, self.term(tree), 1, ctypes.byref(value)) & 0xFF
        assert self.get_numeral_int64(self.keep(value.value), ctypes.byref(number)) & 0xFF
        return number.value


def random_number(draw):
    edge = draw.choice([0, 0, 0, 8, 1 << 7, 1 << 31, 1 << 32, 1 << 63])
    return max(-(1 << 63), draw.choice([1, 1, -1]) * edge + draw.randint(-9, 9))


def random_integer(draw, depth, leaf):
    def operand():
        return random_integer(draw, depth - 1, leaf)

    if depth <= 0:
        return leaf()
    kind = draw.choice(["add", "sub", "mul", "div", "mod", "unary_minus", "ite", "bits"])
    if kind == "ite":
        return (kind, random_boolean(draw, depth - 1, leaf), operand(), operand())
    if kind == "bits":
        width = draw.choice([1, 8, 32, 64])
        name = draw.choice(["bvand", "bvor", "bvxor", "bvshl", "bvashr", "bvnot"])
        vectors = [("int2bv", width, operand()) for _ in range(1 if name == "bvnot" else 2)]
        return ("bv2int", (name, *vectors), draw.randrange(2))
    return (kind, operand()) if kind == "unary_minus" else (kind, operand(), operand())


def random_boolean(draw, depth, leaf):
    kind = draw.choice(["eq", "distinct", "le", "lt", "ge", "gt", "and", "or", "xor", "not"])
    operand = random_boolean if kind in ("and", "or", "xor", "not") else random_integer
    return (kind, *(operand(draw, depth - 1, leaf) for _ in range(1 if kind == "not" else 2)))


def test_the_arguments_of_each_function_are_those_in_z3s_headers():
    headers = "".join(path.read_text() for path in (Z3 / "include").glob("z3*.h"))
    declared = dict(re.findall(r"\bZ3_API\s+Z3_(\w+)\(([^)]*)\)", headers))
    numbers = ("int", "unsigned", "bool", "int64_t", "uint64_t", "Z3_error_handler")
    kinds = dict.fromkeys((*numbers, "Z3_ast_print_mode"), "n") | {"Z3_string": "s"}

    def kind_of(parameter):
        return "[" if "[" in parameter else kinds.get(parameter.split()[0].strip("*"), "o")

    assert len(FUNCTIONS) > 80
    for name, arguments in FUNCTIONS.items():
        expected = "".join(map(kind_of, declared[name].split(",")[1:])).replace("n[", "a")
        assert re.fullmatch(arguments.replace("-", "."), expected), name


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_a_term_has_the_value_that_z3_gives_it(bench, seed):
    draw = random.Random(seed)
    terms = [
        random_integer(draw, draw.randint(1, 3), lambda: random_number(draw)) for _ in range(1500)
    ]

    def values_by_z3():
        solver = bench.solver()
        texts = []
        for term in terms:
            simplified = solver.keep(solver.simplify(solver.term(term)))
            texts.append(ctypes.string_at(solver.ast_to_string(simplified)).decode())
        numerals = (re.fullmatch(r"\(- (\d+)\)|(\d+)", text) for text in texts)
        return [found and (-int(found[1]) if found[1] else int(found[2])) for found in numerals]

    values = bench.with_z3(values_by_z3)
    # Z3 leaves the value of a division by zero open, and no constant has more than 64 bits.
    known = [(t, v) for t, v in zip(terms, values, strict=True) if v is not None and abs(v) < 2**63]

    def check_each():
        solver = bench.solver()
        return [solver.check(("eq", term, value)) for term, value in known]

    answers, counts = bench.with_prover(check_each)
    assert len(known) > 1000
    assert answers == [SAT] * len(known)
    assert counts.witnessed > 0.9 * len(known)

    def check_others():
        solver = bench.solver()
        return [solver.check(("distinct", term, value)) for term, value in known[:150]]

    answers, counts = bench.with_prover(check_others)
    assert (answers, counts.witnessed) == ([UNSAT] * 150, 0)


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_no_answer_contradicts_z3s(bench, seed):
    def ask():
        draw, answers = random.Random(seed), []

        def leaf():
            return draw.choice(["x", "y", "z", draw.randint(-3, 9)])

        for _ in range(60):
            solver = bench.solver(20_000)
            for name in "xyz":
                low = draw.randint(-4, 4)
                solver.require(("and", ("le", low, name), ("gt", low + draw.randint(0, 12), name)))
            for _ in range(3):
                solver.solver_push(solver.handle)
                solver.require(random_boolean(draw, draw.randint(0, 2), leaf))
                answers.append(solver.check(random_boolean(draw, 2, leaf)))
                solver.solver_pop(solver.handle, draw.randrange(2))
            solver.del_context()
        return answers

    (ours, counts), theirs = bench.with_prover(ask), bench.with_z3(ask)
    assert all(one * other != UNSAT * SAT for one, other in zip(ours, theirs, strict=True))
    assert ours.count(UNSAT) > 20 and counts.witnessed > 20
    assert ours.count(UNKNOWN) <= theirs.count(UNKNOWN)


def test_counting_values_finds_each_once(bench):
    def count():
        solver, found = bench.solver(), []
        solver.require(("le", 0, "tx"), ("lt", "tx", 384), ("eq", ("mod", ("div", "tx", 32), 3), 1))
        while solver.check() == SAT:
            found.append(solver.value_of("tx"))
            solver.require(("distinct", "tx", found[-1]))
        return sorted(found)

    found, counts = bench.with_prover(count)
    assert found == [tx for tx in range(384) if tx // 32 % 3 == 1]
    assert counts.witnessed == len(found)


def ask_about_squares(bench, budget, name="x"):
    """No square is 2 more than a multiple of 4. Proving that takes Z3 some work."""
    solver = bench.solver(budget)
    solver.require(("le", 0, name), ("lt", name, 30))
    return solver.check(("eq", ("mod", ("mul", name, name), 4), 2))


def test_near_its_budget_z3_answers_as_it_would_without_the_prover(bench):
    budgets = [round(50 * 1.25**step) for step in range(36)]

    def ask():
        return [ask_about_squares(bench, budget) for budget in budgets]

    answers, counts = bench.with_prover(ask)
    assert answers == bench.with_z3(ask)
    assert {UNSAT, UNKNOWN} == set(answers)
    assert counts.replayed > answers.count(UNKNOWN)
    assert counts.inconclusive == 0


@pytest.mark.parametrize("needs_proof", [False, True])
def test_a_pass_runs_again_exactly_if_z3_proves_a_query_in_the_background(bench, needs_proof):
    budgets = [round(50 * 1.25**step) for step in range(0, 36, 2)]

    def run_pass(budget):
        solving, answers = Solving(AnswerFile("/dev/null/none", "")), []
        bench.prover.switch_on(solving)

        def ask():
            answers.append(ask_about_squares(bench, budget))
            if needs_proof and answers[-1] != UNSAT:
                raise ValueError("not proved")
            return answers[-1]

        try:
            return solving.run_pass(ask), tuple(answers), solving.forked
        except ValueError:
            return UNKNOWN, tuple(answers), solving.forked

    results = bench.with_z3(lambda: [run_pass(budget) for budget in budgets])
    plain = bench.with_z3(lambda: [ask_about_squares(bench, budget) for budget in budgets])
    assert [result for result, _, _ in results] == plain
    assert set(results) == {
        (UNSAT, (UNSAT,), 0),
        (UNKNOWN, (UNKNOWN,), 1),
        (UNSAT, (UNKNOWN, UNSAT), 1),
    }


def test_answers_are_remembered_by_content_and_damage_only_loses_them(bench, tmp_path):
    def ask(budget, name):
        answer, counts = bench.with_prover(
            lambda: ask_about_squares(bench, budget, name), tmp_path / "answers"
        )
        return answer, counts.solved + counts.replayed > 0

    assert ask(10_000_000, "x") == (UNSAT, True)
    assert ask(10_000_000, "another") == (UNSAT, False)
    assert ask(10, "x") == (UNKNOWN, True)
    assert ask(10, "x") == (UNKNOWN, False)
    rows = (tmp_path / "answers").read_bytes()
    (tmp_path / "answers").write_bytes(rows.translate(bytes([0, *range(2, 256), 1])))
    assert ask(10_000_000, "x") == (UNSAT, True)


def test_a_context_from_before_the_prover_gets_its_answers(bench):
    def ask():
        earlier = bench.solver()
        bench.prover.switch_on(Solving(AnswerFile("/dev/null/none", "")))
        earlier.solver_dec_ref(earlier.handle)
        earlier.handle, earlier.integer = earlier.mk_solver(), earlier.mk_int_sort()
        earlier.require(("lt", "x", 3))
        answers = earlier.check(("gt", "x", 1)), earlier.check(("gt", "x", 2))
        return answers, bench.prover.counts().witnessed

    assert bench.with_z3(ask) == ((SAT, UNSAT), 1)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda solver: solver.simplify(solver.term(1)),
        lambda solver: solver.term(("not", 1)),
        lambda solver: solver.term(("add", 1, 2, 3)),
        lambda solver: solver.solver_pop(solver.handle, 1),
    ],
)
def test_what_the_prover_does_not_know_ends_the_process(bench, misuse):
    assert bench.with_prover(lambda: misuse(bench.solver())) == 70


def test_another_z3_or_none_gets_no_prover(bench, tmp_path, monkeypatch):
    assert prover_module.problem_with(bench.caller) == ""
    assert "loads no Z3" in prover_module.problem_with(build_caller(tmp_path, ["getpid"]))
    monkeypatch.setattr(prover_module, "TESTED_Z3", "4.0.0")
    assert "not been tested with Z3 4.1" in prover_module.problem_with(bench.caller)


def test_the_library_is_compiled_once_and_again_if_it_is_damaged(prebuilt, tmp_path):
    store = shutil.copytree(prebuilt / "store", tmp_path / "store")
    version = native_tools(tmp_path).host_version

    def load_with_no_compiler():
        return LibraryBuild(["false"], version, str(tmp_path), Store(str(store))).load()

    assert load_with_no_compiler().function_name
    (entry,) = store.glob("v1/host/*")
    entry.write_bytes(entry.read_bytes()[:-1])
    with pytest.raises(OSError, match="compiler has failed"):
        load_with_no_compiler()
