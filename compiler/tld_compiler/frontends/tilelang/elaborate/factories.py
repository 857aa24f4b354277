"""Finds the kernel that a factory stands for, when it compiles kernels itself.

Such a function may compile a helper before it makes its own kernel, or return something that does
more than the kernel does. So it runs on past each compile, and what it returns decides.
"""

import dis
import inspect
import itertools
from typing import Any, NamedTuple

import tvm

from tld_compiler.frontends import policy
from tld_compiler.frontends.interface import Call
from tld_compiler.frontends.tilelang.elaborate.stand_ins import PretendKernel
from tld_compiler.frontends.tilelang.private import jit
from tld_compiler.user_code.reads.input_log import input_log

_MAX_LAUNCHES = 3  # enough for a warm-up; a function that goes on is a test or a benchmark


class FactoryResult(NamedTuple):
    value: Any
    options: jit.CompileOptions = jit.CompileOptions()
    does_more: bool = False  # the function compiles this kernel, and returns something else


class _Compiled(PretendKernel):
    def __init__(self, func: Any, options: jit.CompileOptions, call: Call) -> None:
        super().__init__(func, options.out_idx)
        name = getattr(jit.function_of(func), "__qualname__", "")
        self._is_own = name.startswith(f"{call.name}.") or name == call.name
        self._options = options
        self._launches = 0
        self._pretence = input_log().take_pretence()  # all that its TIR can rest on
        input_log().note_pretence(self._pretence)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._launches += 1
        if self._launches > _MAX_LAUNCHES:
            raise policy.CompileReached(self.prim_func, self._options)
        return super().__call__(*args, **kwargs)


def stop_at_compiles() -> None:
    def stop(func: Any, options: jit.CompileOptions) -> None:
        raise policy.CompileReached(func, options)

    jit.intercept_compiles(stop)
    jit.intercept_lowering(stop, lambda: None)


def run(call: Call, kwargs: dict[str, Any]) -> FactoryResult:
    """Call the factory with the call's positional arguments and these keywords."""
    compiled: list[_Compiled] = []
    is_served = not call.program.short_cut and call.args_from != "guess"
    must_go_on = is_served and _may_return_a_value(call.kernel)

    def compile(func: Any, options: jit.CompileOptions) -> _Compiled:
        compiled.append(kernel := _Compiled(func, options, call))
        if kernel._is_own and not must_go_on:
            raise policy.CompileReached(func, options)
        return kernel

    jit.intercept_compiles(compile)
    try:
        value = call.kernel(*call.args, **kwargs)
    except policy.CompileReached as reached:
        if not any(reached.made is kernel.prim_func for kernel in compiled):  # `tilelang.lower`
            return FactoryResult(reached.made, reached.options, does_more=True)
        value = None
    except (Exception, SystemExit):
        if not any(kernel._is_own for kernel in compiled):
            raise
        value = None  # as when it checks results that are made up
    finally:
        stop_at_compiles()
    return _chosen(call, value, compiled) if compiled else FactoryResult(value)


def holds_kernel(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(holds_kernel, value))
    return isinstance(value, tvm.tirx.PrimFunc) or jit.is_jit(jit.without_autotuner(value))


def _chosen(call: Call, value: Any, compiled: list[_Compiled]) -> FactoryResult:
    own = [kernel for kernel in compiled if kernel._is_own]
    kernel = (own or compiled)[0]
    # A rehearsed call stands for its first compile, and has calls of their own for the others.
    if not (own and call.args_from == "rehearsal"):
        if holds_kernel(value):
            return FactoryResult(value)
        kernel = next((each for each in compiled if each is value), kernel)
    is_returned = value is kernel
    if not is_returned or len(compiled) == 1:  # nothing after its compile has had a say
        input_log().take_pretence()
        input_log().note_pretence(kernel._pretence)
    return FactoryResult(kernel.prim_func, kernel._options, does_more=not is_returned)


def _may_return_a_value(function: Any) -> bool:
    return not (inspect.isfunction(function) or inspect.ismethod(function)) or any(
        step.opname == "RETURN_VALUE" and (before.opname, before.argval) != ("LOAD_CONST", None)
        for before, step in itertools.pairwise(dis.get_instructions(function))
    )
