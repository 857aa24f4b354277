"""From saving an edit to a loadable library, for each kind of edit."""

import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks import edits, harness
from benchmarks.harness import KERNELS, Row

_PEER = "stock compile, warm"


def measure(repeats: int) -> Iterator[Row]:
    cases = [(kind, name) for kind in edits.KINDS for name in KERNELS if edits.applies(kind, name)]
    ours, peer = ({case: [] for case in cases} for _ in range(2))
    with harness.fresh_workspace() as root, harness.warm_tilelang() as stock:
        for round_number in range(repeats + 1):
            harness.tld("stop")
            harness.tld("cache", "clear")  # or Z3's answers to earlier edits would be remembered
            # A machine's speed drifts, so what is compared is measured back to back.
            for kind, name in cases:
                _start_from_the_reference(root, name)
                text = edits.edited(kind, name, round_number)
                seconds = harness.timed_edit(root / "reference.py", text, name)
                harness.verify_libraries()  # or an idle daemon would do so beside the peer
                peer_seconds, _ = stock(root / "reference.py", f"{name}()")
                if round_number:  # the first warms both sides
                    ours[kind, name].append(seconds)
                    peer[kind, name].append(peer_seconds)

    for name in KERNELS:
        case = edits.KINDS[0], name
        yield Row(f"Edit to library, a constant, {name}", _PEER, ours[case], peer[case])
    for kind in edits.KINDS:
        means = (_means(times, kind) for times in (ours, peer))
        yield Row(f"Edit to library, {kind}, geometric mean", _PEER, *means)


def _start_from_the_reference(root: Path, kernel: str) -> None:
    """Or each edit would also undo the one before, which is of another kind."""
    harness.save_and_build(root / "reference.py", edits.edited(edits.KINDS[0], kernel, 0), kernel)
    harness.verify_libraries()


def _means(times: dict[tuple[str, str], list[float]], kind: str) -> list[float]:
    rounds = zip(*(samples for case, samples in times.items() if case[0] == kind), strict=True)
    return list(map(statistics.geometric_mean, rounds))
