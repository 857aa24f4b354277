"""Fetch GPU kernels from the tld build daemon.

The names in `__all__` are the whole public interface. They load on first use, so that importing
this package costs nothing.
"""

__version__ = "0.1.0"
__all__ = ["CompileError", "install", "load"]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from tld._client.dropin import install
    from tld._client.loader import load
    from tld._errors import CompileError

_DEFINING_MODULES = {
    "CompileError": "tld._errors",
    "install": "tld._client.dropin",
    "load": "tld._client.loader",
}


def __getattr__(name: str) -> object:
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module 'tld' has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(_DEFINING_MODULES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
