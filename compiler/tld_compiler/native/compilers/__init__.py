"""The device compilers, a module for each. `native.device` chooses among them."""

from typing import NamedTuple, Protocol

from tld._protocol.jobs import DeviceBinary, DeviceInput
from tld_compiler.frontends.interface import Send
from tld_compiler.native.tools import NativeTools


class Workbench(NamedTuple):
    tools: NativeTools
    send: Send  # for the log
    ptx: bool = False  # stop at PTX


class DeviceCompiler(Protocol):
    NAME: str

    def obstacle(self, device: DeviceInput, tools: NativeTools) -> str | None:
        """Why it cannot take this kernel, as far as that is known without trying."""

    def compile(self, device: DeviceInput, bench: Workbench) -> DeviceBinary: ...
