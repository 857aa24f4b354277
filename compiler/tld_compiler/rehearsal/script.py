"""Runs a file as a script, then its tests."""

import argparse
import builtins
import contextlib
import importlib
import random
import sys
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

from tld_compiler.rehearsal import rewriting, tests
from tld_compiler.rehearsal.director import Curtain, Director
from tld_compiler.rehearsal.stub import Stub
from tld_compiler.user.imports import Importer, show_as_source
from tld_compiler.user.inputs import Ledger


def perform(ledger: Ledger, director: Director, after_each: Callable[[], None]) -> None:
    program = ledger.program
    code = rewriting.compile_for_rehearsal(program.source, program.file, program.kernel_lines)

    def run_module(module: ModuleType, source: bytes, path: str) -> None:
        is_own = path == program.file
        exec(code if is_own else rewriting.compile_for_rehearsal(source, path), vars(module))

    show_as_source(program.file, program.source)
    setattr(builtins, rewriting.DIRECTOR, director)
    Importer(ledger, run_module).install()
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = program.file
    is_package = program.file.endswith("/__init__.py")
    main.__package__ = program.module if is_package else program.module.rpartition(".")[0]
    _disarm(program.source)

    def attempt(case: tests.Case) -> None:
        director.doubtful = case.doubtful
        try:
            case.run()
        except Curtain:
            raise
        except BaseException as error:
            if not isinstance(error, SystemExit) or error.code:
                director.on_stumble(error)
        after_each()

    director.start_clock()
    with contextlib.suppress(Curtain, Exception):
        attempt(tests.Case(lambda: exec(code, vars(main)), doubtful=False))
        for case in tests.cases(vars(main)):
            attempt(case)
    director.stop_clock()


def _disarm(source: bytes) -> None:
    random.seed(0)
    time.sleep = lambda _: None
    _forgive_required_arguments()
    # The tests are run afterwards. A runner would import the file anew, with all its plug-ins.
    for runner, signs in (("pytest", b"pytest testing.main"), ("unittest", b"unittest")):
        if any(sign in source for sign in signs.split()) and b"main" in source:
            with contextlib.suppress(ImportError):
                vars(importlib.import_module(runner))["main"] = lambda *_, **__: 0


def _forgive_required_arguments() -> None:
    """There is no command line, so a required argument takes its first choice, or is unknown."""
    parse = argparse.ArgumentParser.parse_known_args

    def parse_leniently(parser: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> Any:
        for action in parser._actions:
            if action.required:
                action.required = False
                action.default = next(iter(action.choices or ()), Stub())
        return parse(parser, *args, **kwargs)

    argparse.ArgumentParser.parse_known_args = parse_leniently  # type: ignore[method-assign,assignment]
