"""Defines `tld.install`."""

import sys


def install() -> None:
    """Sends every TileLang compile of this process, from here on, through the daemon.

    It may be called before or after `import tilelang`, and more than once. What tld cannot serve
    exactly is left to TileLang, as is everything while no daemon can be had.
    """
    # A kernel's file may call this, and a worker that imports the file has its own hooks.
    if "tld_compiler.serving.worker" not in sys.modules:
        from tld import _dropin

        _dropin.install()
