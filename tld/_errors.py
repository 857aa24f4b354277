"""The three things that can be at fault: the request, the toolchain, or a kernel."""

from tld._protocol.model import Diagnostic


class UsageError(ValueError):
    """A bad path, address, argument or setting."""


class ToolchainFault(RuntimeError):
    """A compiler is missing or broken, or the daemon cannot be reached."""


class CompileError(Exception):
    """A kernel does not compile.

    `diagnostics` holds one dictionary for each message, as `tld check --json` prints them.
    """

    __module__ = "tld"

    def __init__(self, diagnostics: list[Diagnostic]) -> None:
        from tld import _rendering

        super().__init__(diagnostics)
        self.diagnostics = [_rendering.as_json(diagnostic) for diagnostic in diagnostics]
        self._text = "\n" + "\n\n".join(
            _rendering.as_text(diagnostic) for diagnostic in diagnostics
        )

    def __str__(self) -> str:
        return self._text
