"""Starts a toolchain server in any interpreter: `python boot.py FD FRONTEND SCRATCH NAME=FOLDER...`

The interpreter may lack tld and msgpack. They are loaded from the daemon's copies, one package at
a time, because the daemon's whole site-packages would hide the interpreter's own compiler.
"""

import importlib.util
import sys


def _load_package(name: str, folder: str) -> None:
    if name in sys.modules:
        return
    spec = importlib.util.spec_from_file_location(name, f"{folder}/__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


if __name__ == "__main__":
    descriptor, frontend, scratch, *packages = sys.argv[1:]
    for package in packages:
        _load_package(*package.split("=", 1))

    from tld_compiler.server import serve

    serve(int(descriptor), frontend, scratch)
