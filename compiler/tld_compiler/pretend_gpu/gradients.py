"""Lets autograd run in a rehearsal, where some tensors have data and others only a shape.

To torch these are CPU and `meta` tensors, and its engine refuses a gradient that is not on the
device of its tensor. It makes one exception, for subclasses that dispatch in Python. So every
gradient travels through the engine as a `_Gradient`, and user code gets plain tensors.
"""

import ast
import inspect
import linecache
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tld._protocol.model import Finding, Position
from tld._rendering import counted
from tld_compiler.pretend_gpu.operators import map_tensors
from tld_compiler.pretend_gpu.tensors import WithCustomOps
from tld_compiler.user_code import syntax
from tld_compiler.user_code.reads.input_log import input_log
from tld_compiler.user_code.rehearsal.stub import Stub


class _Gradient(torch.Tensor):
    """Behaves as any other tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C._DisableTorchDispatch():
            return op(*args, **kwargs or {})


class _BackwardMode(WithCustomOps):
    """Makes a `_Gradient` of each result, unless it is about to be stored as a `.grad`."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(op, types, *_unwrapped([args, kwargs]))
        is_stored = isinstance(
            torch._C._current_autograd_node(), torch._C._functions.AccumulateGrad
        )
        return result if is_stored else _wrapped(result)


def install(on_fault: Callable[[Finding], None]) -> None:
    """Patches autograd. `on_fault` is told of each `backward` that the engine would refuse."""
    run_engine = torch.autograd._engine_run_backward
    node_class: Any = torch.autograd.function.BackwardCFunction
    apply = node_class.apply

    def run_backward(outputs: Any, gradients: Any, *args: Any, **kwargs: Any) -> Any:
        with _disable_current_modes(), _BackwardMode():
            result = run_engine(outputs, tuple(_wrapped(gradients)), *args, **kwargs)
        return result and tuple(_unwrapped(result))

    def apply_backward(node: Any, *gradients: Any) -> Any:
        with _disable_current_modes():
            result = apply(node, *_unwrapped(gradients))
        wanted = len(node.needs_input_grad)
        if isinstance(result, Stub):
            return (None,) * wanted
        returned = result if isinstance(result, tuple | list) else [result]
        known = [None if isinstance(one, Stub) else one for one in returned]
        # The engine ignores surplus results if they are all None.
        is_wrong = len(known) < wanted or any(one is not None for one in known[wanted:])
        if is_wrong and (finding := _wrong_count(node._forward_cls, len(known), wanted)):
            on_fault(finding)
        # The rehearsal goes on to the kernels further up.
        return (None,) * wanted if is_wrong else tuple(_wrapped(known))

    torch.autograd._engine_run_backward = run_backward
    node_class.apply = apply_backward


def _wrapped(value: Any) -> Any:
    return map_tensors(lambda tensor: _as_class(_Gradient, tensor), value)


def _unwrapped(value: Any) -> Any:
    def plain(tensor: torch.Tensor) -> torch.Tensor:
        return _as_class(torch.Tensor, tensor) if isinstance(tensor, _Gradient) else tensor

    return map_tensors(plain, value)


def _as_class(kind: type, tensor: torch.Tensor) -> torch.Tensor:
    """Returns another tensor on the same storage."""
    with torch._C.DisableTorchFunction():
        return torch.Tensor._make_subclass(kind, tensor)


def _wrong_count(function: Any, returned: int, wanted: int) -> Finding | None:
    """Returns the error for an autograd function, or None if its `backward` is not the user's."""
    code = getattr(inspect.unwrap(function.backward), "__code__", None)
    if code is None or input_log().is_toolchain(code.co_filename):
        return None
    return Finding(
        "gradient-count",
        f"`{function.__name__}.backward` returns {counted(returned, 'gradient')}, "
        f"but `apply` was given {counted(wanted, 'argument')}",
        position=Position(code.co_filename, _line_of_return(code.co_filename, code.co_firstlineno)),
        notes=["help: return one for each argument, with None for those that need no gradient"],
    )


def _line_of_return(file: str, first_line: int) -> int:
    """Returns the line of a function's only `return`, or else that of its `def`."""
    for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
        if not isinstance(node, ast.FunctionDef):
            continue
        if min([node.lineno, *(one.lineno for one in node.decorator_list)]) == first_line:
            returns = [one for one in syntax.walk_scope(node) if isinstance(one, ast.Return)]
            return returns[0].lineno if len(returns) == 1 else node.lineno
    return first_line
