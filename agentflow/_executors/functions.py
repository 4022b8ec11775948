"""The program's own functions, written out as a module that a model's code can import."""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from textwrap import dedent, indent
from typing import Any, Generic, NoReturn, ParamSpec, TypeVar

T = TypeVar("T")
P = ParamSpec("P")


@dataclass
class Alias:
    """An import under another name: `import name as alias`."""

    name: str
    alias: str


@dataclass
class ImportFromModule:
    """An import of some names from a module: `from module import a, b`."""

    module: str
    imports: list[str | Alias]


Import = str | ImportFromModule | Alias


class FunctionWithRequirementsStr:
    """A function given as source text, which only the executor ever runs."""

    def __init__(self, func: str, python_packages: Sequence[str] = (), global_imports: Sequence[Import] = ()) -> None:
        self.func = func
        self.python_packages = list(python_packages)
        self.global_imports = list(global_imports)
        try:
            definitions = [node for node in ast.parse(func).body if isinstance(node, _DEFINITIONS)]
        except SyntaxError as error:
            raise ValueError(f"The function's source does not compile: {error}") from error
        if len(definitions) != 1:
            raise ValueError(f"The source must define one function, not {len(definitions)}.")
        self._definition = definitions[0]

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("A function given as text can be called only by code in the executor.")


@dataclass
class FunctionWithRequirements(Generic[T, P]):
    """A function for executed code to call, with the packages and imports that it needs."""

    func: Callable[P, T]
    python_packages: list[str] = field(default_factory=list)
    global_imports: list[Import] = field(default_factory=list)

    @classmethod
    def from_callable(
        cls, func: Callable[P, T], python_packages: Sequence[str] = (), global_imports: Sequence[Import] = ()
    ) -> FunctionWithRequirements[T, P]:
        """Wrap a function whose source code can be read."""
        return cls(func, list(python_packages), list(global_imports))

    @staticmethod
    def from_str(
        func: str, python_packages: Sequence[str] = (), global_imports: Sequence[Import] = ()
    ) -> FunctionWithRequirementsStr:
        """Wrap the source code of one function."""
        return FunctionWithRequirementsStr(func, python_packages, global_imports)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        return self.func(*args, **kwargs)


_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def with_requirements(
    python_packages: Sequence[str] = (), global_imports: Sequence[Import] = ()
) -> Callable[[Callable[P, T]], FunctionWithRequirements[T, P]]:
    """A decorator that says which packages and imports a function needs in the executor."""

    def decorate(func: Callable[P, T]) -> FunctionWithRequirements[T, P]:
        decorated = FunctionWithRequirements.from_callable(func, python_packages, global_imports)
        functools.update_wrapper(decorated, func)
        return decorated

    return decorate


def to_stub(func: Callable[..., Any] | FunctionWithRequirementsStr) -> str:
    """The function's signature and docstring, for a prompt."""
    if isinstance(func, FunctionWithRequirementsStr):
        node = func._definition
        returns = f" -> {ast.unparse(node.returns)}" if node.returns else ""
        head = f"{node.name}({ast.unparse(node.args)}){returns}"
        doc = ast.get_docstring(node, clean=False)
    else:
        plain = func.func if isinstance(func, FunctionWithRequirements) else func
        head = f"{plain.__name__}{inspect.signature(plain)}"
        doc = plain.__doc__
    return f"def {head}:\n" + indent(f'"""{doc}"""\n...' if doc else "...", "    ")


def packages_of(functions: Sequence[Any]) -> list[str]:
    return list(dict.fromkeys(name for function in functions for name in getattr(function, "python_packages", ())))


def module_source(functions: Sequence[Any]) -> str:
    imports = (_import_line(item) for function in functions for item in getattr(function, "global_imports", ()))
    return "".join(f"{part}\n\n" for part in ["\n".join(dict.fromkeys(imports)), *map(_source_of, functions)])


def _import_line(item: Import) -> str:
    if isinstance(item, ImportFromModule):
        return f"from {item.module} import {', '.join(map(_imported_name, item.imports))}"
    return f"import {_imported_name(item)}"


def _imported_name(item: str | Alias) -> str:
    return item if isinstance(item, str) else f"{item.name} as {item.alias}"


def _source_of(function: Any) -> str:
    if isinstance(function, FunctionWithRequirementsStr):
        return function.func
    source = dedent(inspect.getsource(function.func if isinstance(function, FunctionWithRequirements) else function))
    # A definition's own line comes after its decorators, which the module could not import.
    return "".join(source.splitlines(keepends=True)[ast.parse(source).body[0].lineno - 1 :])
