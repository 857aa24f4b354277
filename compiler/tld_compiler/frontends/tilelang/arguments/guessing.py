"""Makes up a kernel's arguments from their names and annotations, and mends them by its asserts."""

import ast
import dataclasses
import enum
import inspect
import itertools
import linecache
import re
import textwrap
import traceback
import typing
from collections.abc import Callable, Iterator
from typing import Any

import tilelang.language as T

from tld._errors import is_machine_failure
from tld._protocol.jobs import Elaborated
from tld_compiler.frontends.interface import BadRequest, Call
from tld_compiler.frontends.tilelang.elaborate import kernels, wrappers
from tld_compiler.frontends.tilelang.private import jit, sampling

_MOST_TRIALS = 60
_FEW = 4
# By name, the first that matches: a value for each variant.
_NUMBERS = [
    (r"thread", (128, 128)),
    (r"stage|depth|split|unroll|repeat|iter", (2, 1)),
    (r"(block|tile|blk|chunk|^b)_?k$", (32, 64)),
    (r"block|tile|blk|chunk|^b[mn]$", (64, 128)),
    (r"head_?(dim|size)|^d_?(head|[kvq]k?|h)?$|^dim(_\w+)?$", (128, 64)),
    (r"group_?size|align", (128, 32)),
    (r"top_?k|head|^hq?$|mult|layer|warp|vec", (4, 8)),
    (r"batch|^b[sz]?$|group", (2, 1)),
    (r"stride|dilation|pad|^k[hw]$", (1, 1)),
    (r"expert|sms?$|cores", (64, 128)),
    (r"hidden", (4096, 1024)),
    (r"seq|len|token", (1024, 512)),
    (r"", (1024, 256)),
]
_OTHER_NUMBERS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 1024, 4096)
_FLAG = re.compile(r"^(is|has|use|with|enable|do|need|trans|save|round)(_|$|pose)|causal|exists$")
_TENSOR = re.compile(r"(?!torch\.)\w+\.(\w*Tensor|ptr)\b")
_FRACTION = re.compile(r"eps|scale$|alpha|beta|^lr$|clamp|scalar|_value$|theta")


def needs(call: Call) -> tuple[dict[str, Any], ast.Module, Any]:
    """The annotation of each argument that the call lacks, and the function with its syntax."""
    tuned = jit.without_caches(call.kernel)
    kernel = jit.without_autotuner(tuned)
    function = wrappers.defined(call) or inspect.unwrap(kernel)
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, TypeError, SyntaxError):
        return {}, ast.Module([], []), function
    settled = {*call.kwargs, *sampling.first_config(tuned, [], call.kwargs), *_tensors(tree)}
    settled.update(jit.runtime_parameters(kernel) if jit.is_jit(kernel) else [])
    signature = inspect.signature(kernel if inspect.ismethod(kernel) else function)
    constants = set(_constants(tree)) - set(_extents_of(set(call.kwargs), tree))
    annotations = _required(signature, function) | dict.fromkeys(sorted(constants), int)
    for name in _inner_parameters(tree):
        annotations.setdefault(name, inspect.Parameter.empty)
    return {name: kind for name, kind in annotations.items() if name not in settled}, tree, function


def guess(call: Call, variant: int) -> Elaborated:
    annotations, tree, function = needs(call)
    choices: dict[str, list[Any]] = {}
    records = {}  # a dataclass's fields are guessed one by one, as `parameter.field`
    inner = set(_inner_extents(tree)) if variant else set()
    for name, annotation in annotations.items():
        if dataclasses.is_dataclass(annotation) or hasattr(annotation, "_fields"):
            records[name] = annotation
            choices |= {
                f"{name}.{field}": possible for field, possible in _fields(annotation, variant)
            }
        else:
            choices[name] = _choices(name, annotation, variant)
            if name in inner and choices[name][0] == _NUMBERS[-1][1][variant]:
                choices[name].insert(0, _FEW)

    def with_values(values: dict[str, Any]) -> Call:
        kwargs = {name: value for name, value in values.items() if "." not in name}
        for name, kind in records.items():
            own = (value.partition(".") for value in values if value.startswith(f"{name}."))
            kwargs[name] = kind(**{parts[2]: values["".join(parts)] for parts in own})
        return dataclasses.replace(call, kwargs=call.kwargs | kwargs)

    if not choices and not call.kwargs:
        raise BadRequest("bad-argument", "there is nothing to guess")
    return _search(with_values, choices, tree, function)


def _search(
    with_values: Callable[[dict[str, Any]], Call],
    choices: dict[str, list[Any]],
    tree: ast.AST,
    function: Any,
) -> Elaborated:
    """Keep a change that gets the kernel's Python further, and go on from where it then fails."""
    values = {name: choice[0] for name, choice in choices.items()}
    changes: Iterator[dict[str, Any]] = iter([{}])
    failure: Exception | None = None
    furthest = [0]
    for _ in range(_MOST_TRIALS):
        if (change := next(changes, None)) is None:
            break
        try:
            trial = with_values(values | change)
            found = kernels.find(trial)
        except Exception as error:
            if is_machine_failure(error):
                raise
            file = function.__code__.co_filename
            frames = traceback.walk_tb(error.__traceback__)
            lines = [line for frame, line in frames if frame.f_code.co_filename == file]
            if failure is None or lines > furthest:
                failure, furthest, values = error, lines, values | change
                changes = _changes(
                    choices, values, tree, [linecache.getline(file, n) for n in lines]
                )
        else:
            return kernels.pack(trial, found)
    assert failure is not None
    raise failure


def _changes(
    choices: dict[str, list[Any]], values: dict[str, Any], tree: ast.AST, lines: list[str]
) -> Iterator[dict[str, Any]]:
    """Other values for the arguments behind some lines: those that the lines name come first."""
    text = " ".join(lines)
    literals: list[Any] = [int(digits) for digits in re.findall(r"\b[1-9]\d{0,5}\b", text)]
    literals += re.findall(r"""["'](\w+)["']""", text)
    options = {}
    for word in _behind(re.findall(r"[^\W\d]\w*", text), tree):
        for name in (choice for choice in choices if choice.partition(".")[0] == word):
            named = [literal for literal in literals if type(literal) is type(values[name])]
            equal = [value for value in values.values() if type(value) is type(values[name]) is int]
            options[name] = [*named, *choices[name][1:], *equal]
    for row in itertools.zip_longest(*([{n: v} for v in option] for n, option in options.items())):
        yield from filter(None, row)
    for (one, ones), (other, others) in itertools.combinations(options.items(), 2):
        yield from ({one: a, other: b} for a, b in itertools.product(ones[:3], others[:3]))


def _behind(names: list[str], tree: ast.AST) -> list[str]:
    """`names`, then the names that they were computed from."""
    assignments = [node for node in ast.walk(tree) if isinstance(node, ast.Assign)]
    found = list(dict.fromkeys(names))
    for name in found:
        for assignment in assignments:
            if name in _names(assignment.targets[0]):
                found += [source for source in _names(assignment.value) if source not in found]
    return found


def _names(node: ast.AST) -> list[str]:
    return list(dict.fromkeys(inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)))


def _constants(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] == "const":
            yield from re.findall(r"\w+", str(getattr(next(iter(node.args), None), "value", "")))


def _tensors(tree: ast.Module) -> Iterator[str]:
    """The parameters that the launch gives, as the text shows them behind any wrapper."""
    for function in _jit_functions(tree):
        declared = [(parameter.arg, parameter.annotation) for parameter in function.args.args]
        statements = (node for node in ast.walk(function) if isinstance(node, ast.AnnAssign))
        declared += [(ast.unparse(node.target), node.annotation) for node in statements]
        yield from (name for name, kind in declared if kind and _TENSOR.match(ast.unparse(kind)))


def _inner_parameters(tree: ast.Module) -> Iterator[str]:
    """Those without a default, of the jit function that a factory defines."""
    for function in _jit_functions(tree)[1:2]:
        parameters = function.args.args
        yield from (p.arg for p in parameters[: len(parameters) - len(function.args.defaults)])


def _jit_functions(tree: ast.Module) -> list[ast.FunctionDef]:
    """The kernel's own function, then those inside it."""
    found = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    return found[:1] + [f for f in found[1:] if "jit" in ast.dump(ast.Tuple(f.decorator_list))]


def _shapes(node: ast.AST) -> Iterator[list[ast.expr]]:
    return (inner.elts for inner in ast.walk(node) if isinstance(inner, ast.Tuple | ast.List))


def _inner_extents(tree: ast.AST) -> Iterator[str]:
    """An axis between a tensor's first and last tends to count heads or the like."""
    for node in ast.walk(tree):
        if isinstance(node, ast.AnnAssign | ast.arg) and node.annotation:
            inner = (extent for shape in _shapes(node.annotation) for extent in shape[1:-1])
            yield from (extent.id for extent in inner if isinstance(extent, ast.Name))


def _extents_of(tensors: set[str], tree: ast.AST) -> Iterator[str]:
    """The constants that an eager kernel reads off these arguments."""
    for node in ast.walk(tree):
        if isinstance(node, ast.AnnAssign) and ast.unparse(node.target) in tensors:
            extents = (extent for shape in _shapes(node.annotation) for extent in shape)
            yield from (extent.id for extent in extents if isinstance(extent, ast.Name))


def _hints(owner: Any) -> dict[str, Any]:
    try:
        return typing.get_type_hints(owner)
    except Exception:
        return {}


def _required(signature: inspect.Signature, owner: Any) -> dict[str, Any]:
    hints = _hints(owner)
    return {
        name: hints.get(name, parameter.annotation)
        for name, parameter in signature.parameters.items()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


def _choices(name: str, annotation: Any, variant: int) -> list[Any]:
    """The likeliest first."""
    name, origin, parts = name.lower(), typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        return list(parts)
    if origin in (tuple, list):
        items = _choices(name, parts[0] if parts else int, variant)
        items = [items[0], 128, 32, 1] if type(items[0]) is int else items
        count = len(parts) if parts[1:2] not in ((), (...,)) else 2
        return list(itertools.islice(itertools.product(items, repeat=count), 16))
    if parts:  # a union
        present = [part for part in parts if part is not type(None)]
        choices = _choices(name, present[0], variant)
        return [*choices, None] if len(present) < len(parts) else choices
    if isinstance(annotation, type) and issubclass(annotation, enum.Enum):
        return list(annotation)
    unknown = annotation in (inspect.Parameter.empty, Any)
    if annotation is bool or (unknown and _FLAG.search(name)):
        return [False, True]
    if "dtype" in name or "dtype" in str(annotation).lower() or name.endswith("_type"):
        return _dtypes(name, annotation, variant)
    if annotation is float or (unknown and _FRACTION.search(name)):
        return [1e-6 if "eps" in name else 1.0, 0.5]
    if annotation is str:
        return [""]
    number = next(values for pattern, values in _NUMBERS if re.search(pattern, name))[variant]
    return [number, *(other for other in _OTHER_NUMBERS if other != number)]


def _dtypes(name: str, annotation: Any, variant: int) -> list[Any]:
    names = [("float16", "bfloat16")[variant], "float32", "bfloat16", "float8_e4m3fn", "int32"]
    if re.search(r"acc", name):
        names.insert(0, "float32")
    elif re.search(r"ind(ex|ices)|idx|pos", name):
        names.insert(0, "int32")
    dtypes = [T.dtype(name) for name in dict.fromkeys(names)]
    if "torch" in str(annotation):
        return [dtype.as_torch() for dtype in dtypes]
    return list(map(str, dtypes)) if annotation is str else dtypes


def _fields(kind: Any, variant: int) -> Iterator[tuple[str, list[Any]]]:
    hints = _hints(kind)
    for name, parameter in inspect.signature(kind).parameters.items():
        if repr(parameter.default) != "<factory>":
            default = [] if parameter.default is parameter.empty else [parameter.default]
            yield name, default + _choices(name, hints.get(name, parameter.annotation), variant)
