"""This package is the frontend for TileLang."""

import os

from tld_compiler.frontends.interface import Frontend


def load(scratch: str) -> Frontend:
    """Imports TileLang, checks that tld supports its version, and returns its frontend."""
    os.environ["TILELANG_CACHE_DIR"] = os.path.join(scratch, "tilelang-cache")
    import tqdm

    tqdm.tqdm.monitor_interval = 0  # its thread would make forks unsafe
    from tld_compiler.frontends.tilelang.private.versions import support

    support.require()
    from tld_compiler.frontends.tilelang.frontend import TileLangFrontend

    return TileLangFrontend()
