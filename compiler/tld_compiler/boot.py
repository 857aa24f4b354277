"""Runs a module of tld's in any interpreter: `python boot.py FOLDERS MODULE ARGUMENT...`

The interpreter may lack tld and msgpack. They are loaded from the daemon's copies, one package at
a time, because the daemon's whole site-packages would hide the interpreter's own compiler.
"""

import importlib.util
import json
import sys


def _load_package(name: str, folder: str) -> None:
    if name in sys.modules:
        return
    spec = importlib.util.spec_from_file_location(name, f"{folder}/__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


if __name__ == "__main__":
    folders, module, *arguments = sys.argv[1:]
    for package, folder in json.loads(folders).items():
        _load_package(package, folder)
    importlib.import_module(module).main(*arguments)
