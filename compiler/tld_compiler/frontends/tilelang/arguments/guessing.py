"""Tells the search for a guess which arguments a TileLang kernel lacks, and runs its trials."""

import ast
import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import tilelang.language as T

from tld._protocol.jobs import Elaborated
from tld_compiler.frontends.interface import BadRequest, Call
from tld_compiler.frontends.tilelang.elaborate import kernels, wrappers
from tld_compiler.frontends.tilelang.private import jit, sampling
from tld_compiler.user_code.guessing.candidates import Candidates, type_hints
from tld_compiler.user_code.guessing.search import MissingArguments, search

_TENSOR = re.compile(r"(?!torch\.)\w+\.(\w*Tensor|ptr)\b")


def missing_arguments(call: Call) -> MissingArguments:
    """Returns the compile-time arguments that neither the call nor an autotuner supplies."""
    tuned = jit.without_caches(call.kernel)
    kernel = jit.without_autotuner(tuned)
    function = wrappers.defined(call) or inspect.unwrap(kernel)
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, TypeError, SyntaxError):
        return MissingArguments({}, function, ast.Module([], []))
    supplied = {*call.kwargs, *sampling.first_config(tuned, [], call.kwargs), *_tensors(tree)}
    supplied.update(jit.runtime_parameters(kernel) if jit.is_jit(kernel) else [])
    signature = inspect.signature(kernel if inspect.ismethod(kernel) else function)
    constants = set(_constants(tree)) - set(_extents_of(set(call.kwargs), tree))
    annotations = _required(signature, function) | dict.fromkeys(sorted(constants), int)
    for name in _inner_parameters(tree):
        annotations.setdefault(name, inspect.Parameter.empty)
    lacking = {name: kind for name, kind in annotations.items() if name not in supplied}
    return MissingArguments(lacking, function, tree)


def guess(call: Call, variant: int) -> Elaborated:
    """Elaborates the kernel with made-up values for its missing arguments."""
    missing = missing_arguments(call)
    if not missing.annotations and not call.kwargs:
        raise BadRequest("bad-argument", "there is nothing to guess")

    def attempt(guessed: dict[str, Any]) -> tuple[Call, kernels.FoundKernel]:
        trial = dataclasses.replace(call, kwargs=call.kwargs | guessed)
        return trial, kernels.find(trial)

    small_counts = set(_middle_extents(missing.tree)) if variant else set()
    return kernels.pack(*search(missing, Candidates(variant, _dtypes), small_counts, attempt))


def _dtypes(names: list[str], annotation: Any) -> list[Any]:
    dtypes = [T.dtype(name) for name in names]
    if "torch" in str(annotation):
        return [dtype.as_torch() for dtype in dtypes]
    return list(map(str, dtypes)) if annotation is str else dtypes


def _constants(tree: ast.AST) -> Iterator[str]:
    """Yields the names that calls such as `T.const("m, n")` declare."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] == "const":
            yield from re.findall(r"\w+", str(getattr(next(iter(node.args), None), "value", "")))


def _tensors(tree: ast.Module) -> Iterator[str]:
    """Yields the parameters that the source declares as tensors, which a launch supplies."""
    for function in _jit_functions(tree):
        declared = [(parameter.arg, parameter.annotation) for parameter in function.args.args]
        statements = (node for node in ast.walk(function) if isinstance(node, ast.AnnAssign))
        declared += [(ast.unparse(node.target), node.annotation) for node in statements]
        yield from (name for name, kind in declared if kind and _TENSOR.match(ast.unparse(kind)))


def _inner_parameters(tree: ast.Module) -> Iterator[str]:
    """Yields the required parameters of the first jit function that a factory defines."""
    match _jit_functions(tree):
        case [_, inner, *_]:
            required = len(inner.args.args) - len(inner.args.defaults)
            yield from (parameter.arg for parameter in inner.args.args[:required])


def _jit_functions(tree: ast.Module) -> list[ast.FunctionDef]:
    """Returns the kernel's own function, followed by the jit functions inside it."""
    found = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    return [f for f in found if f is found[0] or "jit" in ast.dump(ast.Tuple(f.decorator_list))]


def _shapes(node: ast.AST) -> Iterator[list[ast.expr]]:
    return (inner.elts for inner in ast.walk(node) if isinstance(inner, ast.Tuple | ast.List))


def _middle_extents(tree: ast.AST) -> Iterator[str]:
    """Yields the extents between a tensor's first and last, which tend to count heads."""
    for node in ast.walk(tree):
        if isinstance(node, ast.AnnAssign | ast.arg) and node.annotation:
            inner = (extent for shape in _shapes(node.annotation) for extent in shape[1:-1])
            yield from (extent.id for extent in inner if isinstance(extent, ast.Name))


def _extents_of(tensors: set[str], tree: ast.AST) -> Iterator[str]:
    """Yields the constants that an eager kernel takes from the shapes of these arguments."""
    for node in ast.walk(tree):
        if isinstance(node, ast.AnnAssign) and ast.unparse(node.target) in tensors:
            extents = (extent for shape in _shapes(node.annotation) for extent in shape)
            yield from (extent.id for extent in extents if isinstance(extent, ast.Name))


def _required(signature: inspect.Signature, owner: Any) -> dict[str, Any]:
    """Returns the annotation of each parameter that has no default."""
    hints = type_hints(owner)
    return {
        name: hints.get(name, parameter.annotation)
        for name, parameter in signature.parameters.items()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }
