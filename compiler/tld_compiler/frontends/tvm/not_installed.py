"""Stands in where apache-tvm is not installed.

A toolchain that fails to start ends the whole command. This one starts, and gives each TVMScript
file one diagnostic, so that the workspace's other kernels are still built.
"""

import os
import sys
from collections.abc import Collection
from typing import Any, NoReturn

from tld._protocol.jobs import Program
from tld._protocol.model import Finding
from tld_compiler.frontends.interface import BadRequest, Installation

_CODE = "missing-compiler"
_MESSAGE = f"this file needs apache-tvm, which {sys.executable} does not have"
_HELP = [
    "help: install tld's `tvm` extra: in its clone, pip install '.[tvm]'",
    'help: or name an interpreter that has it in the settings: python = { tvm = "..." }',
]


class NotInstalledFrontend:
    """Answers every job with the diagnostic `missing-compiler`."""

    def installation(self) -> Installation:
        # Watched, so that installing it takes effect under a running daemon.
        watched = [f"{folder}/tvm/__init__.py" for folder in sys.path if os.path.isabs(folder)]
        return Installation("", watched, [], {}, {}, [], [], [])

    def warm_up(self) -> None:
        pass

    def registries_digest(self) -> str:
        return ""

    def enter_program(self, program: Program, wanted: Collection[str]) -> None:
        # This stops an import from the client's folders, which a worker also searches.
        sys.modules["tvm"] = None  # type: ignore[assignment]

    def expression_scope(self) -> dict[str, Any]:
        return {}

    def explain(self, error: BaseException, finding: Finding) -> Finding:
        if isinstance(error, ImportError) and (error.name or "").partition(".")[0] == "tvm":
            return finding._replace(code=_CODE, message=_MESSAGE, notes=_HELP)
        return finding

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise BadRequest(_CODE, _MESSAGE)

    elaborate = lower = try_lowering = autopsy = trace = _refuse
