"""Finds all that a piece of code could read or alter, whichever way its branches go.

It works from bytecode, and from the values that the names in it have now. Each thing that is
reached has a key: a module's variable, a mutable object, a tensor's memory, or another package's
state as a whole.
"""

import ast
import builtins
import contextlib
import dis
import enum
import gc
import inspect
import sys
import textwrap
from collections.abc import Callable, Hashable, Iterator
from functools import cache
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from tld_compiler.user_code import syntax

EVERYTHING = "everything"  # the key for code that may reach anything at all

_IMMUTABLE = (type(None), int, float, complex, str, bytes, range, slice, CodeType, enum.Enum)
_CODE = (ModuleType, FunctionType, type)
_COMPILERS = frozenset({"tilelang", "tvm", "tvm_ffi", "tld_compiler"})
# Packages whose functions depend on their arguments alone, apart from `_SETTERS`
_STATELESS = _COMPILERS | {
    *("builtins", "torch", "numpy", "math", "time", "itertools", "functools", "operator"),
    *("typing", "collections", "dataclasses", "statistics", "copy", "contextlib", "argparse"),
    "logging",  # what goes into a log does not come back
}
_SETTERS = ("set_", "_set_", "register", "use_", "enable", "disable")
_REACH_ANYTHING = frozenset(
    {"eval", "exec", "globals", "vars", "locals", "setattr", "delattr", "__import__"}
    | {"import_module", "modules", "_getframe", "putenv", "unsetenv", "chdir"}
)
# Modules that share one state, the file system
_FILES = frozenset({"os", "posix", "posixpath", "genericpath", "io", "_io", "pathlib", "shutil"})
# Attributes of a compiler's object that lead to the user's function
_WRAPPED = ("orig_func", "func", "jit_impl", "__wrapped__")
_MADE_BY_RUNNING = ("PrimFunc", "IRModule")  # types whose decorators run the body at once
_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_STORES = ("STORE_GLOBAL", "STORE_NAME", "DELETE_GLOBAL", "DELETE_NAME")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
_BINDING = {dis.opmap["IMPORT_NAME"], dis.opmap["MAKE_FUNCTION"]}
_CALLING = {number for name, number in dis.opmap.items() if "CALL" in name}

Namespace = dict[str, Any]


def variable(namespace: Namespace, name: str) -> Hashable:
    """Returns the key of a module's variable."""
    return id(namespace), name


def only_binds(statement: CodeType) -> bool:
    """Returns whether a statement imports or defines something, and calls nothing."""
    operations = set(statement.co_code[::2])  # each instruction is an opcode and an argument
    return bool(operations & _BINDING) and not operations & _CALLING


class Reach:
    """Collects the keys of all that some code and names can reach."""

    def __init__(self, is_users: Callable[[Namespace], bool], into_kernels: bool) -> None:
        """Takes `into_kernels=False` to treat the call of a kernel as reaching nothing."""
        self.read: set[Hashable] = set()  # variables
        self.written: set[Hashable] = set()
        self.touched: dict[Hashable, object] = {}  # objects and packages, kept alive by key
        self._is_users = is_users
        self._into_kernels = into_kernels
        self._seen: dict[int, object] = {}
        self._only_binds = False

    def add_statement(self, code: CodeType, namespace: Namespace) -> None:
        """Adds what a top-level statement that has just run may have read.

        The body of a function that it has defined is reached only when something uses that
        function.
        """
        self._only_binds = only_binds(code)
        self.add_code(code, namespace, nested=False)
        for inner in syntax.nested_code(code):
            defined = namespace.get(inner.co_name)
            if not callable(defined) or type(defined).__name__ in _MADE_BY_RUNNING:
                self.add_code(inner, namespace)
            elif not inner.co_flags & inspect.CO_NEWLOCALS:  # the body of a class
                self.add_code(inner, namespace, nested=False)
                for part in syntax.nested_code(inner):
                    if part.co_name.startswith("<") or not part.co_flags & inspect.CO_NEWLOCALS:
                        self.add_code(part, namespace)

    def add_code(self, code: CodeType, namespace: Namespace, nested: bool = True) -> None:
        """Adds what a code object reaches, and with `nested` what the code inside it reaches."""
        steps = _steps_of(code)
        for index, step in enumerate(steps):
            if step.opname in _STORES:
                self.written.add(variable(namespace, step.argval))
            elif step.opname in _LOADS:
                following = map(steps.__getitem__, range(index + 1, len(steps)))
                self._follow(self._load(namespace, step.argval), step.argval, following)
            elif step.opname == "IMPORT_NAME":
                # The two instructions before an import push its level and its `from` list.
                level, names = steps[index - 2].argval, steps[index - 1].argval
                self._import(code, namespace, step.argval, level, names)
        for inner in syntax.nested_code(code) if nested else ():
            self.add_code(inner, namespace)

    def add_name(self, namespace: Namespace, name: str) -> None:
        """Adds a module's variable, and all that its value reaches."""
        self._follow(self._load(namespace, name), name, iter(()))

    def _load(self, namespace: Namespace, name: str) -> Any:
        self.read.add(variable(namespace, name))
        return namespace.get(name, vars(builtins).get(name))

    def _follow(self, value: Any, name: str, following: Iterator[dis.Instruction]) -> None:
        """Adds `value`, or for a module only the part that the following attribute loads name."""
        step = next(following, None)
        owner = None
        while isinstance(value, ModuleType) and step and step.opname in _ATTRIBUTE_LOADS:
            owner, name = value, step.argval
            if self._is_users(vars(owner)):
                value = self._load(vars(owner), name)
            else:
                value = vars(owner).get(name)
                self._add_package(owner.__name__, name)
            step = next(following, None)
        is_stored_into = step is not None and step.opname in ("STORE_ATTR", "DELETE_ATTR")
        is_users_module = isinstance(value, ModuleType) and self._is_users(vars(value))
        is_patched = is_stored_into and _package_of(value) in (*_COMPILERS, "torch")
        is_reflection = name in _REACH_ANYTHING and isinstance(value, BuiltinFunctionType)
        if step and is_stored_into and is_users_module:
            self.written.add(variable(vars(value), step.argval))
        elif (is_patched and not _memory_of(value)) or is_reflection:
            self.touched[EVERYTHING] = None
        else:
            self._add(value)

    def _import(
        self, code: CodeType, namespace: Namespace, name: str, level: int, names: Any
    ) -> None:
        package = str(namespace.get("__package__") or "").rsplit(".", max(level, 1) - 1)[0]
        module = sys.modules.get(".".join(filter(None, [package, name])) if level else name)
        if module is None:
            self.touched[EVERYTHING if level else ("package", name.partition(".")[0])] = None
        elif not self._is_users(vars(module)):
            for imported in names or [""]:
                # To bind a module or a function reads nothing yet. Its uses lead to the package.
                value = vars(module).get(imported) if imported else module
                if not (self._only_binds and isinstance(value, _CODE)):
                    self._add_package(module.__name__, imported)
        elif names == ("*",):
            self._add(module)
            self.written.update(variable(namespace, var) for var in vars(module))
        elif names:
            for imported in names:
                self.add_name(vars(module), imported)
        elif code.co_name != "<module>":  # it becomes a local, whose uses are not followed
            self._add(sys.modules[name.partition(".")[0]])

    def _add_package(self, module: str, name: str) -> None:
        """Adds the use of `name` from a module that is not the user's."""
        package = module.partition(".")[0]
        if name in _REACH_ANYTHING or (package in _STATELESS and name.startswith(_SETTERS)):
            self.touched[EVERYTHING] = None
        elif package in _FILES:
            self.touched["package", "os"] = None
        elif package not in _STATELESS:
            self.touched["package", package] = None

    def _add(self, root: Any) -> None:
        """Adds an object, and everything mutable that it refers to."""
        pending = [root]
        while pending:
            value = pending.pop()
            if not issubclass(type(value), _IMMUTABLE) and id(value) not in self._seen:
                self._seen[id(value)] = value
                pending += self._parts_of(value)

    def _parts_of(self, value: Any) -> list[Any]:
        """Notes an object itself as reached, and returns the objects to go on to."""
        kind = type(value)
        if (self._only_binds and issubclass(kind, _CODE)) or _package_of(value) == "logging":
            return []
        if issubclass(kind, ModuleType):
            return self._parts_of_module(value)
        if kind is FunctionType and self._is_users(value.__globals__):
            return self._parts_of_function(value)
        if issubclass(kind, type) and self._is_users(_namespace_of(value)):
            self.touched[id(value)] = value
            return [*vars(value).values(), *value.__bases__]
        if kind in (FunctionType, BuiltinFunctionType) or issubclass(kind, type):
            self._add_package(str(value.__module__), value.__name__)
            wrapped = vars(value).get("__wrapped__") if kind is FunctionType else None
            return [wrapped, getattr(value, "__self__", None) if value.__module__ is None else None]
        if kind in (tuple, frozenset, MethodType):
            return gc.get_referents(value)
        if _package_of(value) in _COMPILERS:
            attributes = getattr(value, "__dict__", {}) if self._into_kernels else {}
            return [attributes.get(name) for name in _WRAPPED]
        if _package_of(value) in ("torch", "numpy") and not gc.is_tracked(value):
            if memory := _memory_of(value):
                self.touched["memory", memory] = value
            return []
        self.touched[("memory", memory) if (memory := _memory_of(value)) else id(value)] = value
        return [kind, *gc.get_referents(value)]

    def _parts_of_module(self, module: ModuleType) -> list[Any]:
        """Returns all of a module's values, since the module as a whole has been handed on."""
        namespace = vars(module)
        if not self._is_users(namespace):
            self._add_package(module.__name__, "")
            return []
        self.touched[id(namespace)] = namespace
        return [value for name, value in namespace.items() if not name.startswith("__")]

    def _parts_of_function(self, function: FunctionType) -> list[Any]:
        code, namespace = function.__code__, function.__globals__
        is_factory = "prim_func" in code.co_names and {"torch", "compile"}.isdisjoint(code.co_names)
        if is_factory and not self._into_kernels:
            return []
        self.add_code(code, namespace)
        for name in _names_in_annotations(code) if self._into_kernels else ():
            self.add_name(namespace, name)
        cells = function.__closure__ or ()
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        return [*cells, *defaults, *vars(function).values()]


@cache
def _steps_of(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


@cache
def _names_in_annotations(code: CodeType) -> set[str]:
    """Returns the globals that a function's annotations name.

    TileLang evaluates annotations from the source, even those of local variables, for which Python
    compiles no code.
    """
    with contextlib.suppress(OSError, SyntaxError):
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(code)))))
        annotations = filter(None, (getattr(node, "annotation", None) for node in nodes))
        names = [node for part in annotations for node in ast.walk(part)]
        local = {node.arg for node in nodes if isinstance(node, ast.arg)}
        local |= {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        return {node.id for node in names if isinstance(node, ast.Name)} - local
    return set()


def _package_of(value: Any) -> str:
    module = value.__name__ if isinstance(value, ModuleType) else type(value).__module__
    return str(module).partition(".")[0]


def _namespace_of(cls: type) -> Namespace:
    return getattr(sys.modules.get(cls.__module__), "__dict__", {})


def _memory_of(value: Any) -> int:
    """Returns a number that a tensor or array shares with all its views, and 0 for other values."""
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    if numpy and isinstance(value, numpy.ndarray):
        if isinstance(value.base, numpy.ndarray) or _package_of(value.base) == "torch":
            return _memory_of(value.base)
        return int(value.ctypes.data)
    if torch and isinstance(value, torch.Tensor):
        with torch._C.DisableTorchFunction():
            return int(value.untyped_storage().data_ptr()) or id(value)
    return 0
