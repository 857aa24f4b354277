"""Gives tests the machine's native compilers directly, with no server."""

from tld._store.store import Store
from tld_compiler.frontends.fast_lowering.library import LibraryBuild
from tld_compiler.frontends.interface import Installation
from tld_compiler.native.tools import NativeTools


def native_tools(scratch):
    """Finds the tools as a server with no frontend would."""
    return NativeTools(Installation("", [], [], {}, {}, [], [], []), str(scratch))


def load_fast_lowering(store, scratch):
    """Loads the fast-lowering library, and first compiles it into the store if it is not there."""
    tools = native_tools(scratch)
    return LibraryBuild(tools.cxx, tools.host_version, str(scratch), Store(str(store))).load()
