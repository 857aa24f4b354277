"""Serves an unchanged TileLang program's compiles from the daemon.

This module runs at the start of every Python process under `tld run`, so it imports nothing of
weight and waits for the program to import TileLang by itself.
"""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


def install() -> None:
    """Attaches to TileLang now, or as soon as the program has imported it."""
    if "tilelang" in sys.modules:
        _attach(late=True)
    elif not any(isinstance(finder, _AfterImport) for finder in sys.meta_path):
        sys.meta_path.insert(0, _AfterImport())


def inherited_path(python_path: str | None) -> str:
    """Returns the PYTHONPATH under which every Python process installs the hook."""
    others = [entry for entry in (python_path or "").split(":") if entry != _STARTUP]
    return ":".join([_STARTUP, *others]) if python_path else _STARTUP


class _AfterImport:
    """Finds TileLang as the other finders would, and attaches to it once it has loaded."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "tilelang":
            return None
        finders = (finder for finder in sys.meta_path if finder is not self)
        found = (
            finder.find_spec(name, path, target)
            for finder in finders
            if hasattr(finder, "find_spec")
        )
        spec = next(filter(None, found), None)
        if spec and spec.loader and spec.origin:
            load = spec.loader.exec_module

            def load_and_attach(module: ModuleType) -> None:
                load(module)
                if module.__name__ == name:  # a loader may be shared
                    _attach(late=False)

            spec.loader.exec_module = load_and_attach  # type: ignore[method-assign]
        return spec


def _attach(late: bool) -> None:
    """Routes TileLang's compiles to the daemon, or says on stderr why it cannot."""
    try:
        from tld_compiler.frontends.tilelang.private.versions import support

        support.require()
        from tld._dropin import serving

        serving.attach(late)
    except Exception as error:
        print(f"tld: TileLang compiles by itself: {error}", file=sys.stderr)
