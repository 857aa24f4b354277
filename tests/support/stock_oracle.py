"""For each folder on stdin, prints the TIR that stock TileLang makes of its `k.scale()`.

Each is imported in a fork of its own, with the variables that come with it.
"""

import importlib
import json
import os
import sys

import tilelang  # noqa: F401

for line in sys.stdin:
    folder, variables = json.loads(line)
    if os.fork() == 0:
        os.chdir(folder)
        os.environ.update(variables)
        sys.path.insert(0, folder)
        sys.dont_write_bytecode = True
        try:
            answer = importlib.import_module("k").scale.get_tir().script()
        except Exception:
            answer = None
        print(json.dumps(answer), flush=True)
        os._exit(0)
    os.wait()
