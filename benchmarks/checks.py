"""What the checks and the tracking of lines add to a lowering, and what a dry run takes."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import Row

_PEER = Path(__file__).with_name("_checks_peer.py")


def measure(repeats: int) -> Iterator[Row]:
    with harness.fresh_workspace() as root:
        output = harness.run(sys.executable, "-P", _PEER, root, repeats)
    for name, (ours, bare, dry) in json.loads(output.splitlines()[-1]).items():
        yield Row(f"lowering {name}, with checks", "TileLang's passes", ours, bare, as_cost=True)
        yield Row(f"dry run of {name}", "its lowering", dry, ours, as_cost=True)
