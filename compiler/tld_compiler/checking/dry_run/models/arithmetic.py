"""Functions of values, and of pointers."""

import operator
from collections.abc import Callable
from typing import Any

import numpy

from tld_compiler.checking.dry_run import values
from tld_compiler.checking.dry_run.evaluation import (
    address,
    choose,
    evaluate,
    fitted,
    lose,
    number,
    pointer,
)
from tld_compiler.checking.dry_run.machine.crews import NOWHERE, Crew, Pointer
from tld_compiler.checking.dry_run.models.registry import models
from tld_compiler.checking.dry_run.terms import Term
from tld_compiler.checking.dry_run.values import OPAQUE, Value

_ON_BITS: dict[str, Callable[..., Any]] = {
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": lambda a: -1 - a,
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
_ON_NUMBERS = {name: function for function, names in _SYNONYMS for name in names}
_SMOOTH = (
    *("exp", "exp2", "exp10", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "tanh", "erf"),
    *("sin", "cos", "tan", "sigmoid", "pow", "rcp", "ieee_frcp", "ieee_fsqrt", "fast_rcp"),
)
_SPELLINGS = ("{}", "{}f", "h{}", "__{}", "__{}f")


@models(*_ON_BITS)
def _bitwise(crew: Crew, call: Term, *arguments: Term) -> Value:
    inputs = [evaluate(crew, argument) for argument in arguments]
    if any(isinstance(one, Pointer) for one in inputs):
        return OPAQUE
    result = _ON_BITS[call.callee](*map(values.as_integers, inputs))
    if call.dtype.startswith("bool"):
        result = (result & 1) != 0
    elif call.element.is_unsigned:
        result = fitted(result, call.element)
    return values.no_surer_than(result, *inputs)


@models(*_ON_NUMBERS)
def _plain(crew: Crew, call: Term, *arguments: Term) -> Value:
    numbers = (argument for argument in arguments if argument.kind != "StringImm")
    return _ON_NUMBERS[call.callee](*(evaluate(crew, argument) for argument in numbers))


@models(*(form.format(name) for name in _SMOOTH for form in _SPELLINGS))
def _smooth(crew: Crew, call: Term, *arguments: Term) -> Value:
    """Any function will do that keeps different values apart, and keeps them finite."""
    numbers = (argument for argument in arguments if argument.kind != "StringImm")
    total = values.as_data(sum(evaluate(crew, argument) for argument in numbers))
    total = values.smaller(values.larger(total, -1e6), 1e6)
    return 1 + total / (1 + abs(total))


@models("if_then_else")
def _if_then_else(crew: Crew, call: Term, condition: Term, first: Term, second: Term) -> Value:
    return choose(crew, condition, first, second)


@models("infinity")
def _infinity(crew: Crew, call: Term, *_: Term) -> Value:
    return numpy.float64("inf")


@models("reinterpret")
def _reinterpret(crew: Crew, call: Term, source: Term) -> Value:
    value = evaluate(crew, source)
    if isinstance(value, Pointer) or call.dtype == "handle":
        if source.dtype != call.dtype:
            lose(value)
        return (
            value if source.dtype == call.dtype else NOWHERE if call.dtype == "handle" else OPAQUE
        )
    if source.element.lanes != call.element.lanes:
        rows = values.regrouped(values.rows_of(value, source.element.lanes), call.element.lanes)
        return values.vector_of(rows)
    if source.element.is_integer and call.element.is_integer:
        return fitted(value, call.element)
    return values.as_data(value)


@models("pack_b16", "pack_b8x4")
def _pack(crew: Crew, call: Term, *parts: Term) -> Value:
    return values.as_data(sum(evaluate(crew, part) for part in parts))


@models("tvm_access_ptr")
def _access_pointer(
    crew: Crew, call: Term, kind: Term, base: Term, offset: Term, *_: Term
) -> Value:
    bits = kind.element.bits
    at = pointer(crew, base).moved(evaluate(crew, offset) * (bits * kind.element.lanes))
    return at._replace(bits=bits)


@models("address_of")
def _address_of(crew: Crew, call: Term, element: Term) -> Value:
    return address(crew, element)[0] if element.kind == "BufferLoad" else pointer(crew, element)


@models("handle_add_byte_offset")
def _add_bytes(crew: Crew, call: Term, base: Term, offset: Term) -> Value:
    return pointer(crew, base).moved(evaluate(crew, offset) * 8)


@models("__ldg")
def _cached_load(crew: Crew, call: Term, element: Term) -> Value:
    return evaluate(crew, element) if element.kind == "BufferLoad" else OPAQUE


@models("get_lane_idx")
def _lane(crew: Crew, call: Term, *size: Term) -> Value:
    return crew.threads % (number(crew, size[0]) if size else 32)


@models("get_warp_idx", "get_warp_idx_sync")
def _warp(crew: Crew, call: Term, *size: Term) -> Value:
    return crew.threads // (number(crew, size[0]) if size else 32)


@models("get_warp_group_idx")
def _warp_group(crew: Crew, call: Term, *sizes: Term) -> Value:
    size, warps = [*(number(crew, one) for one in sizes), *(32, 4)[len(sizes) :]]
    return crew.threads // (size * warps)


@models("tl_shuffle_elect")
def _elect(crew: Crew, call: Term, threads: Term) -> Value:
    """One thread of the block, or of every so many."""
    group = -(-number(crew, threads) // 32) * 32
    return crew.threads % group == 0 if group else crew.threads == 0


@models(
    *("prefetch_tma_descriptor", "prefetch_l1", "prefetchu_l1", "prefetch_l2", "set_max_nreg"),
    *("ptx_fence_barrier_init", "fence_proxy_async", "warpgroup_arrive", "warpgroup_fence_operand"),
    *("pdl_trigger", "pdl_sync", "cudaGridDependencySynchronize", "sync_warp", "__syncwarp"),
    *("cudaTriggerProgrammaticLaunchCompletion", "__threadfence", "__threadfence_block", "assume"),
    *("device_assert", "device_assert_with_msg", "no_set_max_nreg", "rng_init", "printf"),
    *("annotate_producer_reg_dealloc", "annotate_consumer_reg_alloc", "debug_print_var"),
    *("debug_print_buffer_value", "debug_print_msg", "tl::fence_proxy_async", "__nanosleep"),
)
def _nothing_that_is_followed(crew: Crew, call: Term, *_: Term) -> Value:
    return OPAQUE
