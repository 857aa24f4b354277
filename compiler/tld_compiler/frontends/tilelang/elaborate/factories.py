"""Finds the kernel that a factory stands for, when the factory compiles kernels itself.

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
    """What a factory has made, with the options of the compile that it asked for, if any."""

    value: Any
    options: jit.CompileOptions = jit.CompileOptions()
    does_more: bool = False  # the function compiles this kernel, and returns something else


class _Compiled(PretendKernel):
    """A kernel that a factory has compiled. Its fields are private, to hide none of TileLang's."""

    def __init__(self, func: Any, options: jit.CompileOptions, call: Call) -> None:
        super().__init__(func, options.out_idx)
        name = getattr(jit.function_of(func), "__qualname__", "")
        self._is_own = name.startswith(f"{call.name}.") or name == call.name
        self._options = options
        self._launches = 0
        self._pretence = input_log().take_pretence()  # only what came before can affect its TIR
        input_log().note_pretence(self._pretence)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._launches += 1
        if self._launches > _MAX_LAUNCHES:
            raise policy.CompileReached(self.prim_func, self._options)
        return super().__call__(*args, **kwargs)


def stop_at_compiles() -> None:
    """Makes every compile or lowering raise `CompileReached`."""

    def stop(func: Any, options: jit.CompileOptions) -> None:
        raise policy.CompileReached(func, options)

    jit.intercept_compiles(stop)
    jit.intercept_lowering(stop, lambda: None)


def run(call: Call, kwargs: dict[str, Any]) -> FactoryResult:
    """Calls the factory with the call's positional arguments and these keywords."""
    compiled: list[_Compiled] = []
    is_served = not call.program.may_skip_statements and call.args_from != "guess"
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
    """Returns whether a value is a prim_func or a jit function, or a sequence with one."""
    if isinstance(value, list | tuple):
        return any(map(holds_kernel, value))
    return isinstance(value, tvm.tirx.PrimFunc) or jit.is_jit(jit.without_autotuner(value))


def _chosen(call: Call, value: Any, compiled: list[_Compiled]) -> FactoryResult:
    """Returns the kernel that a factory stands for, given its result and what it compiled."""
    own = [kernel for kernel in compiled if kernel._is_own]
    kernel = (own or compiled)[0]
    # A rehearsed call stands for its first compile. The rehearsal reports the others separately.
    if not (own and call.args_from == "rehearsal"):
        if holds_kernel(value):
            return FactoryResult(value)
        kernel = next((each for each in compiled if each is value), kernel)
    is_returned = value is kernel
    if not is_returned or len(compiled) == 1:  # later pretence cannot have chosen this kernel
        input_log().take_pretence()
        input_log().note_pretence(kernel._pretence)
    return FactoryResult(kernel.prim_func, kernel._options, does_more=not is_returned)


def _may_return_a_value(function: Any) -> bool:
    """Returns False only for a function whose every `return` gives None."""
    return not (inspect.isfunction(function) or inspect.ismethod(function)) or any(
        step.opname == "RETURN_VALUE" and (before.opname, before.argval) != ("LOAD_CONST", None)
        for before, step in itertools.pairwise(dis.get_instructions(function))
    )
