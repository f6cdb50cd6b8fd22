"""A guard on the Python values that a rule can reach outside its arguments, which a trace turns into constants.

The guard is conservative. It starts at the rule's code, and follows global and closure variables, the items of
containers, and every attribute whose name occurs in any code that it has reached. It does not follow library code.
"""

from __future__ import annotations

import contextlib
import dis
import enum
import functools
import numbers
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from itertools import chain
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, MethodWrapperType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..tensors import layout
from ..tensors.torch_internals import get_version
from .call_monitor import TensorReadRecorder, may_be_stateful, reject_untraceable_calls
from .proxy import Proxy

_MISSING = object()
_ATOMIC_TYPES = (numbers.Number, str, bytes, type(None), enum.Enum, torch.dtype, torch.device, range)
_CODE_TYPES = (tuple, type, ModuleType, FunctionType, BuiltinMethodType, MethodType, MethodWrapperType, CodeType)
_CONSTANT_PACKAGES = {"torch", "fusedopt", "builtins", "typing", "abc"}
"""Packages whose modules, classes and functions are assumed not to change."""
_DYNAMIC_LOOKUPS = ("getattr", "hasattr", "vars", "__dict__", "asdict", "astuple")
_LIBRARY_DIRECTORIES = ("<frozen", *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")))
_MAX_COMPARED_NUMEL = 256
_HEAP_TYPE_FLAG = 1 << 9


class _Check(NamedTuple):
    name: str
    read_value: Callable[[], Any]
    expected: Any


class EnvironmentGuard:
    """A snapshot of the environment of `optimizer.rule`, and of the callables that the rule may find in a group.

    It keeps no reference to `optimizer`.
    """

    def __init__(self, optimizer: Any) -> None:
        self._callables: list[Any] = []
        self._read_tensors: dict[int, Tensor] = {}
        """The reachable tensors whose values the rule has read, by `id`."""
        self.take_snapshot(optimizer)

    def take_snapshot(self, optimizer: Any) -> None:
        self._rule_key = _get_rule_key(optimizer)
        (function, _), walker = self._rule_key, _EnvironmentWalker(optimizer)
        if walker.own_packages or _get_package(function) != "fusedopt":
            walker.visit_all((function, *self._callables))
        self._checks = walker.checks + list(map(_make_tensor_check, self._read_tensors.values()))
        self._code_objects = walker.code_objects
        self._stateful_objects = {key: value for key, value in walker.visited.items() if may_be_stateful(value)}
        self._tensor_ids = {key for key, value in walker.visited.items() if isinstance(value, Tensor)}
        self.references_data = not all(isinstance(value, _CODE_TYPES) for value in walker.visited.values())
        """Whether the snapshot keeps an object alive that may be large or mutable, such as a model or a list."""

    def add_callables(self, optimizer: Any, callables: Iterable[Any]) -> None:
        if new_callables := [value for value in callables if value not in self._callables]:
            self._callables += new_callables
            self.take_snapshot(optimizer)

    def find_changed_value(self, optimizer: Any) -> str:
        """Return the name of a value that differs from the snapshot, or "" if none does."""
        if _get_rule_key(optimizer) != self._rule_key:
            return "the rule"
        for name, read_value, expected in self._checks:
            if (actual := read_value()) is not expected and not _is_equivalent(actual, expected):
                return name
        return ""

    @contextlib.contextmanager
    def monitor_rule(self) -> Iterator[None]:
        """Reject the calls that no check can represent, and add a check for each tensor that the rule reads."""
        if not self._code_objects:
            yield
            return
        with reject_untraceable_calls(self._code_objects, self._stateful_objects), TensorReadRecorder() as recorder:
            yield
        for key in (recorder.tensors.keys() & self._tensor_ids) - self._read_tensors.keys():
            self._read_tensors[key] = recorder.tensors[key]
            self._checks.append(_make_tensor_check(recorder.tensors[key]))


class _EnvironmentWalker:
    def __init__(self, optimizer: Any) -> None:
        self.checks: list[_Check] = []
        self.code_objects: list[CodeType] = []
        self.visited: dict[int, Any] = {}
        self.own_packages = {_get_package(cls) for cls in type(optimizer).__mro__} - _CONSTANT_PACKAGES
        self._names = {"__call__", "__getitem__"}
        self._strings: set[str] = set()
        """String constants, which count as names if some code looks up attributes dynamically."""
        self._namespaces: list[tuple[str, Any, set[str]]] = []
        """Each object whose attributes are followed, with its name and the attribute names that have been tried."""
        self._instance_methods = {name: value for name, value in vars(optimizer).items() if callable(value)}
        self._optimizer_class = type(optimizer)

    def visit_all(self, roots: tuple[Any, ...]) -> None:
        self._visit_value("the rule", roots)
        self._visit_value(self._optimizer_class.__name__, self._optimizer_class)
        visited_count = 0
        while visited_count != len(self.visited):  # new code adds names, through which more code may be reached
            visited_count = len(self.visited)
            if has_dynamic_lookup := not self._names.isdisjoint(_DYNAMIC_LOOKUPS):
                self._names |= self._strings
            for name in self._names & self._instance_methods.keys():
                self._visit_value(f"self.{name}", getattr(method := self._instance_methods[name], "__func__", method))
            for owner_name, owner, tried_names in self._namespaces:
                own_names = _list_instance_attributes(owner) if has_dynamic_lookup else set()
                for name in sorted((self._names | own_names) - tried_names - {"__dict__"}):
                    tried_names.add(name)
                    read_value = functools.partial(_read_attribute, owner, name)
                    if read_value() is not _MISSING or has_dynamic_lookup:
                        self._add_check(f"{owner_name}.{name}", read_value)

    def _add_check(self, name: str, read_value: Callable[[], Any]) -> None:
        value = read_value()
        self.checks.append(_Check(name, read_value, value))
        self._visit_value(name, value)

    def _visit_value(self, name: str, value: Any) -> None:
        if value is _MISSING or isinstance(value, _ATOMIC_TYPES) or id(value) in self.visited:
            return
        self.visited[id(value)] = value
        match value:
            case Tensor():
                if not (value.requires_grad or value.is_inference() or isinstance(value, Proxy)):
                    self._add_check(name, functools.partial(get_version, value))
            case FunctionType():
                self._visit_function(name, value)
            case MethodType():
                self._visit_value(name, (value.__func__, value.__self__))
                if isinstance(function := value.__func__, FunctionType) and self._is_library_code(function):
                    self._add_instance_checks(name, value.__self__, function)
            case BuiltinMethodType() | MethodWrapperType():
                self._visit_value(name, value.__self__)
            case functools.partial():
                self._visit_value(name, (value.func, value.args, value.keywords))
            case tuple() | frozenset():
                for item in value:
                    self._visit_value(name, item)
            case ContextVar():
                self._add_check(name, functools.partial(value.get, _MISSING))
            case list() | set() | deque():
                self._add_check(name, functools.partial(tuple, value))
            case Mapping():
                self._add_check(name, lambda: tuple(chain.from_iterable(value.items())))
            case type():
                bases = [base for base in value.__mro__ if _get_package(base) not in _CONSTANT_PACKAGES]
                self._namespaces += [(base.__name__, base, set()) for base in bases]
                self._names.update(*(_list_rule_names(base) for base in value.__mro__))
            case _ if hasattr(type(value), "__array_interface__"):
                self._add_check(name, value.tobytes)
            case _ if _list_instance_attributes(value) or _get_package(value) not in _CONSTANT_PACKAGES:
                self._namespaces.append((name, value, set()))
                self._visit_value(name, _read_attribute(value, "__wrapped__"))

    def _add_instance_checks(self, name: str, instance: Any, method: FunctionType) -> None:
        """Check the attributes of `instance` that a library's `method` names, as `get_last_lr` names `_last_lr`."""
        for attribute in sorted(_list_instance_attributes(instance).intersection(method.__code__.co_names)):
            self._add_check(name, functools.partial(_read_attribute, instance, attribute))

    def _is_library_code(self, function: FunctionType) -> bool:
        package = _get_package(function, function.__globals__.get("__name__"))
        is_installed = function.__code__.co_filename.startswith(_LIBRARY_DIRECTORIES)
        return package in _CONSTANT_PACKAGES or (is_installed and package not in self.own_packages)

    def _visit_function(self, name: str, function: FunctionType) -> None:
        code = function.__code__
        if self._is_library_code(function):
            self._visit_value(name, getattr(function, "__wrapped__", None))  # a decorator may wrap the user's code
            return
        self._add_check(name, lambda: (function.__code__, function.__defaults__, function.__kwdefaults__))
        self._visit_value(name, vars(function) or None)
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._add_check(variable, functools.partial(_read_cell, cell))
        for nested_code in _iterate_code_objects(code):
            self.code_objects.append(nested_code)
            self._names.update(nested_code.co_names)
            self._strings.update(constant for constant in nested_code.co_consts if isinstance(constant, str))
            for variable in {op.argval for op in dis.get_instructions(nested_code) if op.opname == "LOAD_GLOBAL"}:
                self._add_check(variable, functools.partial(function.__globals__.get, variable, _MISSING))
            for module_name in {op.argval for op in dis.get_instructions(nested_code) if op.opname == "IMPORT_NAME"}:
                self._add_check(module_name, functools.partial(sys.modules.get, module_name))


def _make_tensor_check(tensor: Tensor) -> _Check:
    return _Check("a tensor", functools.partial(_read_tensor, tensor), _read_tensor(tensor))


def _read_tensor(tensor: Tensor) -> object:
    """Return a value that changes with the tensor. A write through `.data` does not change the version counter."""
    is_cheap_to_read = tensor.numel() <= _MAX_COMPARED_NUMEL and tensor.is_cpu and layout.is_base_strided_tensor(tensor)
    return repr(tensor.tolist()) if is_cheap_to_read else tensor.is_inference() or get_version(tensor)


def _list_rule_names(cls: type) -> tuple[str, ...]:
    """Return the names that `cls.rule` uses. A built-in rule may call a method that a subclass overrides."""
    rule = vars(cls).get("rule")
    return ("rule", *rule.__code__.co_names) if isinstance(rule, FunctionType) else ()


def _get_rule_key(optimizer: Any) -> tuple[Any, CodeType | None]:
    rule = optimizer.rule
    return getattr(rule, "__func__", rule), getattr(rule, "__code__", None)


def _get_package(value: Any, module_name: str | None = None) -> str:
    if module_name is None:
        module_name = value.__name__ if isinstance(value, ModuleType) else _read_attribute(value, "__module__")
    package = (module_name if isinstance(module_name, str) else type(value).__module__).partition(".")[0]
    cls = value if isinstance(value, type) else type(value)
    is_python_defined = cls is FunctionType or cls.__flags__ & _HEAP_TYPE_FLAG
    # Code that `exec` defines without a global `__name__` reports its module as "builtins".
    return "__main__" if package == "builtins" and is_python_defined else package


def _iterate_code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_code_objects(constant)


def _read_attribute(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except Exception:  # configuration classes raise errors of many types for an unknown name
        return _MISSING


def _list_instance_attributes(owner: Any) -> set[str]:
    return set() if isinstance(owner, type | ModuleType) else set(getattr(owner, "__dict__", ()))


def _read_cell(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable is unbound
        return _MISSING


def _is_equivalent(a: Any, b: Any) -> bool:
    """Compare immutable values by equality, and all others by identity."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(_is_equivalent, a, b))
    return (isinstance(a, _ATOMIC_TYPES) or callable(a)) and bool(a == b)
