"""Shows a rehearsal the calls of TileLang's jit functions, and its compiles."""

import inspect
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import tvm

from tld._protocol import targets, values
from tld._protocol.jobs import Elaborated
from tld._protocol.model import JIT_ARGUMENT, Finding, Marks, ReplayPoint
from tld._protocol.rehearsal import Rehearse
from tld_compiler import pretend_gpu
from tld_compiler.frontends.interface import Call, Send
from tld_compiler.frontends.tilelang.elaborate import interfaces, kernels, python_checks, stand_ins
from tld_compiler.frontends.tilelang.ir import units
from tld_compiler.frontends.tilelang.private import jit, pipeline, sampling
from tld_compiler.user_code.reads.input_log import InputLog, input_log
from tld_compiler.user_code.rehearsal import replay as replaying
from tld_compiler.user_code.rehearsal import reporter
from tld_compiler.user_code.rehearsal.calls import CallListener, CallTracker, KernelCall
from tld_compiler.user_code.rehearsal.supervisor import Supervisor

_DEFINED_BY = "_tld_factory"  # an attribute of a jit function: the factory call that defined it


def rehearse(log: InputLog, job: Rehearse, send: Send) -> None:
    reporter.rehearse(log, job, send, _JitTracker)


def replay(log: InputLog, call: Call, point: ReplayPoint) -> Elaborated:
    """Elaborates the kernel that the script makes at `point`. Raises what the kernel raises."""
    func, arguments, options = replaying.replay(
        log, call.name, point, _JitTracker, python_checks.start
    )
    found = kernels.FoundKernel(func, arguments, options=options or jit.CompileOptions())
    return kernels.pack(call, found)._replace(canonical=None, unservable=replaying.UNSERVABLE)


class _RehearsedKernel(stand_ins.PretendKernel):
    """Checks each launch's arguments. Its fields are private, to hide none of TileLang's."""

    def __init__(
        self,
        func: Any,
        options: jit.CompileOptions,
        name: str,
        add_marks: Callable[[Marks], None],
        on_launch: Callable[[str, list[Finding]], None],
    ) -> None:
        super().__init__(func, options.out_idx, add_marks)
        self._name, self._options, self._on_launch = name, options, on_launch

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        interface, faults = self._interface, []
        # Other back ends have other rules. Cython's, for one, takes an address for a tensor.
        has_our_rules = self._options.execution_backend in (None, "auto", "tvm_ffi", "dlpack")
        if has_our_rules and not (kwargs or interface.has_namesakes):
            signature = self._signature._replace(name=self._name)
            if not self._is_for_gpu():  # which takes CPU tensors, though here they all say "cuda"
                signature = signature._replace(host_mapped=True)
            faults = pretend_gpu.faults_of_launch(signature, args, interface.accumulated)
        self._on_launch(interface.digest, faults)
        return super().__call__(*args, **kwargs)

    @cached_property
    def _interface(self) -> interfaces.Interface:
        return interfaces.of(self.prim_func, self.out_idx, self.prim_func.script())

    def _is_for_gpu(self) -> bool:
        try:
            target = (
                units.canonical_target(self._options.target) or input_log().program.default_target
            )
        except targets.TargetError:
            return False
        return target != targets.CPU


class _JitTracker(CallTracker):
    """Patches TileLang, so that its jit functions and compiles report here."""

    def __init__(self, supervisor: Supervisor, listener: CallListener) -> None:
        super().__init__(supervisor, listener)
        self._inner_jits: dict[tuple[KernelCall, str], Any] = {}  # by factory call and name
        jit.observe_creation(self._note_jit)
        jit.intercept_compiles(self._compile)
        jit.intercept_builds(self._build)
        jit.intercept_lowering(self._compile, stand_ins.lowered_artifact)
        sampling.sample_instead_of_tuning(supervisor.catching)
        sampling.replace_timer(stand_ins.do_bench)

    def is_tir(self, value: Any) -> bool:
        return isinstance(value, tvm.tirx.PrimFunc)

    def describe_options(self, call: KernelCall, options: jit.CompileOptions) -> dict[str, str]:
        own = call.own_options or jit.CompileOptions()
        own_configs = pipeline.named(own.pass_configs)
        has_own_target = options.target is own.target
        added = {
            "target": None if has_own_target else units.canonical_target(options.target),
            "out_idx": None if options.out_idx == own.out_idx else options.out_idx,
            "pass_configs": {
                name: value
                for name, value in pipeline.named(options.pass_configs).items()
                if name not in own_configs or own_configs[name] != value
            },
            "compile_flags": [f for f in options.compile_flags if f not in own.compile_flags],
        }
        return {
            name: values.describe(given) for name, given in added.items() if given or given == 0
        }

    def _note_jit(self, kernel: Any) -> None:
        """Links a new jit function to the running call of the factory that defines it."""
        if code := getattr(jit.function_of(kernel), "__code__", None):
            factory = code.co_qualname.partition(".<locals>")[0]
            for running in self._running:
                if running.is_of(code.co_filename, factory) and not running.inner:
                    self._inner_jits[running, code.co_name] = kernel
                    setattr(kernel, _DEFINED_BY, running)

    def _build(self, kernel: Any, args: Any, kwargs: Any, build: Callable[[], Any]) -> Any:
        """Runs a jit function's Python, as a tracked call."""
        code = jit.function_of(kernel).__code__
        arguments = _by_keyword(kernel.signature, args, kwargs)
        call = KernelCall.of(code.co_filename, code.co_qualname, *arguments)
        if call.inner or jit.has_its_name(kernel):
            call.own_options = jit.options_of(kernel)
        else:
            call.kwargs[JIT_ARGUMENT] = code.co_name
        if call.inner:
            outer = getattr(kernel, _DEFINED_BY, None)
            self._merge_with_outer(call, outer, outer and self._selector(outer, call.inner, kernel))
        with self._tracking(call):
            return call.returns(build())

    def _selector(self, factory: KernelCall, name: str, kernel: Any) -> dict[str, str] | None:
        """Returns the arguments that pick `kernel` among a factory's jit functions, if any do."""
        if self._inner_jits.get((factory, name)) is not kernel:
            return None
        return {} if jit.without_autotuner(factory.result) is kernel else {JIT_ARGUMENT: name}

    def _compile(self, func: Any, options: jit.CompileOptions) -> stand_ins.PretendKernel:
        makers = self._makers(func)
        add_marks = self._note_compile(makers, func, options)
        name = makers[0].kernel if makers else "main"
        return _RehearsedKernel(func, options, name, add_marks, partial(self._note_launch, makers))

    def _makers(self, func: Any) -> list[KernelCall]:
        """Returns the calls that made `func`: several, if a factory returns another's result."""
        returning = (call for call in self._calls if _contains(call.result, func))
        if makers := {(call.file, call.kernel): call for call in returning}:
            return list(makers.values())
        if (function := jit.function_of(func)) is None:  # a pass has been run over it
            found = self._latest(lambda other: not other.compiles and other.state != "failed")
            return [found] if found else []
        call = KernelCall.of(function.__code__.co_filename, function.__qualname__, [], {})
        if call.inner:
            found = self._latest(lambda other: other.is_of(call.file, call.kernel))
            return [found] if found else []
        with self._tracking(call):  # a top-level prim_func counts as called without arguments
            call.returns(func)
        return [call]


def _contains(result: Any, func: Any) -> bool:
    if isinstance(result, dict):
        result = list(result.values())
    parts = result if isinstance(result, list | tuple) else [result]
    return any(isinstance(part, tvm.tirx.PrimFunc) and part.same_as(func) for part in parts)


def _by_keyword(
    signature: inspect.Signature, args: Any, kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Returns a call's arguments with the positional ones as keywords, if all of them can be."""
    filled = list(signature.parameters.values())[: len(args)]
    if len(filled) < len(args) or any(p.kind != p.POSITIONAL_OR_KEYWORD for p in filled):
        return list(args), dict(kwargs)
    named = {parameter.name: value for parameter, value in zip(filled, args, strict=True)}
    return [], named | kwargs
