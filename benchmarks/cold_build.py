"""Forty kernels from nothing: no daemon, no store, no index of headers."""

import sys
from collections.abc import Iterator

from benchmarks import harness
from benchmarks.harness import Row

_COUNTS = {"scale_add": 14, "gemm": 13, "attention": 13}
_STOCK = """
import reference
groups = dict()
for name, alphas in {alphas!r}.items():
    kernel = getattr(reference, name)
    funcs = [kernel.get_tir(alpha=alpha) for alpha in alphas]
    groups.setdefault(repr(kernel.pass_configs), (kernel.pass_configs, []))[1].extend(funcs)
for configs, funcs in groups.values():
    assert all(reference.tilelang.par_compile(funcs, out_idx=[-1], pass_configs=configs))
"""


def measure(repeats: int) -> Iterator[Row]:
    ours, stock = [], []
    for _ in range(max(1, repeats // 2)):
        alphas = {name: [harness.new_constant() for _ in range(n)] for name, n in _COUNTS.items()}
        with harness.fresh_workspace() as root:
            tables = [
                f'[[kernel]]\naddress = "reference.py:{name}"\nargs.alpha = "sweep(*{values})"\n'
                for name, values in alphas.items()
            ]
            (root / "tld.toml").write_text("".join(tables))
            ours.append(harness.timed(harness.tld, "build"))
            assert harness.tld("build").endswith("40 cached\n")
            harness.tld("stop")
            stock.append(harness.timed(_par_compile, alphas))
    yield Row("cold build of 40 kernels", "`par_compile`, whole process", ours, stock)


def _par_compile(alphas: dict[str, list[float]]) -> None:
    script = _STOCK.format(alphas=alphas)
    harness.run(sys.executable, "-c", script)
