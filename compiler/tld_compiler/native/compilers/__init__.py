"""This package has a module for each device compiler. `native.device` chooses among them."""

from typing import NamedTuple, Protocol

from tld._protocol.jobs import DeviceBinary, DeviceInput
from tld_compiler.frontends.interface import Send
from tld_compiler.native.tools import NativeTools


class CompileContext(NamedTuple):
    """Holds what a device compiler needs besides its input."""

    tools: NativeTools
    send: Send  # for the log
    ptx: bool = False  # stop at PTX


class DeviceCompiler(Protocol):
    """Defines the interface that each device compiler's module implements."""

    NAME: str

    def why_unusable(self, device: DeviceInput, tools: NativeTools) -> str | None:
        """Returns why this compiler cannot build the kernel, if that is known without trying."""

    def compile(self, device: DeviceInput, context: CompileContext) -> DeviceBinary: ...
