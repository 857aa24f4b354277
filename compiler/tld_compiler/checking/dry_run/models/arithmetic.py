"""Models intrinsics that compute values and pointers."""

import operator
from collections.abc import Callable
from typing import Any

import numpy

from tld_compiler.checking.dry_run import values
from tld_compiler.checking.dry_run.evaluation import (
    address,
    choose,
    evaluate,
    forget_pointee,
    pointer,
    uniform_int,
    wrapped,
)
from tld_compiler.checking.dry_run.machine.warp_sets import NOWHERE, Pointer, WarpSet
from tld_compiler.checking.dry_run.models.registry import models
from tld_compiler.checking.dry_run.tir import Node
from tld_compiler.checking.dry_run.values import UNKNOWN, Value

_BITWISE: dict[str, Callable[..., Any]] = {
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": lambda a: ~(a + 0),
    "shift_left": lambda a, b: a << (b & 63),
    "shift_right": lambda a, b: a >> (b & 63),
}
_SYNONYMS: list[tuple[Callable[..., Any], tuple[str, ...]]] = [
    (operator.add, ("add2", "ieee_add")),
    (operator.sub, ("sub2", "ieee_sub")),
    (operator.mul, ("mul2", "ieee_mul", "fmul")),
    (values.larger, ("max2", "max_nan", "max2_nan")),
    (values.smaller, ("min2", "min_nan", "min2_nan")),
    (lambda a, b, c: a * b + c, ("fma", "fma2", "ieee_fmaf")),
    (abs, ("fabs", "fabsf", "abs2", "__habs")),
    (lambda a: a, ("likely",)),
]
_ARITHMETIC = {name: function for function, names in _SYNONYMS for name in names}
_TRANSCENDENTAL = (
    *("exp", "exp2", "exp10", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "tanh", "erf"),
    *("sin", "cos", "tan", "sigmoid", "pow", "rcp", "ieee_frcp", "ieee_fsqrt", "fast_rcp"),
)
_SPELLINGS = ("{}", "{}f", "h{}", "__{}", "__{}f")


@models(*_BITWISE)
def _bitwise(warp_set: WarpSet, call: Node, *arguments: Node) -> Value:
    inputs = [evaluate(warp_set, argument) for argument in arguments]
    if any(isinstance(one, Pointer) for one in inputs):
        return UNKNOWN
    operation = _BITWISE[call.callee]
    if call.data_type.is_uint64:
        operation = values.as_unsigned(operation)
    result = operation(*map(values.as_integers, inputs))
    if call.dtype.startswith("bool"):
        result = (result & 1) != 0
    elif call.data_type.is_unsigned or call.callee == "shift_left":
        result = wrapped(result, call.data_type)
    return values.with_uncertainty_of(result, *inputs)


@models(*_ARITHMETIC)
def _plain(warp_set: WarpSet, call: Node, *arguments: Node) -> Value:
    numbers = (argument for argument in arguments if argument.kind != "StringImm")
    return _ARITHMETIC[call.callee](*(evaluate(warp_set, argument) for argument in numbers))


@models(*(form.format(name) for name in _TRANSCENDENTAL for form in _SPELLINGS))
def _transcendental(warp_set: WarpSet, call: Node, *arguments: Node) -> Value:
    """Stands in for a transcendental function, with one that keeps values finite and distinct."""
    numbers = (argument for argument in arguments if argument.kind != "StringImm")
    total = values.as_data(sum(evaluate(warp_set, argument) for argument in numbers))
    total = values.smaller(values.larger(total, -1e6), 1e6)
    return 1 + total / (1 + abs(total))


@models("if_then_else")
def _if_then_else(
    warp_set: WarpSet, call: Node, condition: Node, first: Node, second: Node
) -> Value:
    return choose(warp_set, condition, first, second)


@models("large_uint_imm")
def _large_constant(warp_set: WarpSet, call: Node, low: Node, high: Node) -> Value:
    return wrapped(high.value << 32 | low.value, call.data_type)


@models("infinity")
def _infinity(warp_set: WarpSet, call: Node, *_: Node) -> Value:
    return numpy.float64("inf")


@models("reinterpret")
def _reinterpret(warp_set: WarpSet, call: Node, source: Node) -> Value:
    value = evaluate(warp_set, source)
    if isinstance(value, Pointer) or call.dtype == "handle":
        if source.dtype == call.dtype:
            return value
        forget_pointee(value)
        return NOWHERE if call.dtype == "handle" else UNKNOWN
    if source.data_type.lanes != call.data_type.lanes:
        rows = values.regrouped(values.rows_of(value, source.data_type.lanes), call.data_type.lanes)
        return values.vector_of(rows)
    if source.data_type.is_integer and call.data_type.is_integer:
        return wrapped(value, call.data_type)
    return values.as_data(value)


@models("pack_b16", "pack_b8x4")
def _pack(warp_set: WarpSet, call: Node, *parts: Node) -> Value:
    return values.as_data(sum(evaluate(warp_set, part) for part in parts))


@models("tvm_access_ptr")
def _access_pointer(
    warp_set: WarpSet, call: Node, kind: Node, base: Node, offset: Node, *_: Node
) -> Value:
    bits = kind.data_type.bits
    at = pointer(warp_set, base).moved(evaluate(warp_set, offset) * (bits * kind.data_type.lanes))
    return at._replace(bits=bits)


@models("address_of")
def _address_of(warp_set: WarpSet, call: Node, element: Node) -> Value:
    return (
        address(warp_set, element)[0]
        if element.kind == "BufferLoad"
        else pointer(warp_set, element)
    )


@models("handle_add_byte_offset")
def _add_bytes(warp_set: WarpSet, call: Node, base: Node, offset: Node) -> Value:
    return pointer(warp_set, base).moved(evaluate(warp_set, offset) * 8)


@models("__ldg")
def _cached_load(warp_set: WarpSet, call: Node, element: Node) -> Value:
    return evaluate(warp_set, element) if element.kind == "BufferLoad" else UNKNOWN


@models("get_lane_idx")
def _lane(warp_set: WarpSet, call: Node, *size: Node) -> Value:
    return warp_set.threads % (uniform_int(warp_set, size[0]) if size else 32)


@models("get_warp_idx", "get_warp_idx_sync")
def _warp(warp_set: WarpSet, call: Node, *size: Node) -> Value:
    return warp_set.threads // (uniform_int(warp_set, size[0]) if size else 32)


@models("get_warp_group_idx")
def _warp_group(warp_set: WarpSet, call: Node, *sizes: Node) -> Value:
    warp_size = uniform_int(warp_set, sizes[0]) if sizes else 32
    warps_per_group = uniform_int(warp_set, sizes[1]) if len(sizes) > 1 else 4
    return warp_set.threads // (warp_size * warps_per_group)


@models("tl_shuffle_elect")
def _elect(warp_set: WarpSet, call: Node, threads: Node) -> Value:
    """Elects the first thread of the block, or of each group of the given size."""
    group = -(-uniform_int(warp_set, threads) // 32) * 32
    return warp_set.threads % group == 0 if group else warp_set.threads == 0


@models(
    *(
        "prefetch_tma_descriptor",
        "prefetch_l1",
        "prefetchu_l1",
        "prefetch_l2",
    ),
    *("ptx_fence_barrier_init", "fence_proxy_async", "warpgroup_arrive", "warpgroup_fence_operand"),
    *("pdl_trigger", "pdl_sync", "cudaGridDependencySynchronize", "sync_warp", "__syncwarp"),
    *("cudaTriggerProgrammaticLaunchCompletion", "__threadfence", "__threadfence_block", "assume"),
    *("device_assert", "device_assert_with_msg", "no_set_max_nreg", "rng_init", "printf"),
    *("annotate_producer_reg_dealloc", "annotate_consumer_reg_alloc", "debug_print_var"),
    *("debug_print_buffer_value", "debug_print_msg", "tl::fence_proxy_async", "__nanosleep"),
    *("__threadfence_system", "__trap", "__brkpt", "__builtin_assume"),
)
def _no_effect(warp_set: WarpSet, call: Node, *_: Node) -> Value:
    return UNKNOWN
