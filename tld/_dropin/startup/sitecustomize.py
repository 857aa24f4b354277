"""Installs the hook in each process under `tld run`, whose Python imports this as it starts."""

import contextlib
import importlib
import os
import sys


def _start() -> None:
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    if "tld._daemon" not in getattr(sys, "orig_argv", ()):
        # An interpreter that lacks tld, or is too old for it, runs as it would without.
        with contextlib.suppress(ImportError, SyntaxError, TypeError):
            importlib.import_module("tld._dropin").install()
    # Import the sitecustomize that this one hides, if there is one.
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


_start()
