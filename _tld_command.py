"""The entry point of the `tld` command.

It lives outside the package because an unrelated project on PyPI has the same import name, and
installing that one overwrites ours.
"""

import sys

_OVERWRITTEN = """\
error: the package `tld` is not tilelang-daemon's. An unrelated project of that name on PyPI has
overwritten or hidden it. To mend this:
  {python} -m pip uninstall tld
  {python} -m pip install --force-reinstall --no-deps PATH_OR_URL_OF_TILELANG_DAEMON
"""


def main() -> None:
    try:
        import tld
    except ImportError:
        ours = False
    else:
        ours = "CompileError" in getattr(tld, "__all__", ())
    if not ours:
        sys.stderr.write(_OVERWRITTEN.format(python=sys.executable))
        sys.exit(3)

    from tld._cli import main as command

    command()
