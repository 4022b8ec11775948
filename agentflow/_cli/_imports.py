"""Pointing a program's AutoGen imports at agentflow, and finding what it uses that agentflow lacks."""

from __future__ import annotations

import ast
import importlib
import inspect
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from types import ModuleType

from .._values.errors import ModelError
from .._values.left_out import advice_for

OLD, NEW = "autogen", "agentflow"

_LATER_PACKAGES = ("autogen_agentchat", "autogen_core", "autogen_ext")
_TAKE_MODULE_NAMES = ("import_module", "__import__", "importorskip", "patch", "setattr", "getLogger")


def lines_of(text: str) -> list[str]:
    """The lines with their ends. `str.splitlines` would also split where Python does not, as at a form feed."""
    return re.findall(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", text)


@dataclass
class Program:
    """One file. A notebook's cells go through the same `Program`, because they share their imports."""

    imported: dict[str, str] = field(default_factory=dict)
    """The dotted path that each imported name stands for."""
    from_openai: set[str] = field(default_factory=set)
    """The names that stand for the `openai` package or something in it."""

    def migrate(self, source: str, parsable: str | None = None) -> tuple[str, list[tuple[int, str]]]:
        """The new source, and findings by line. `parsable` is the source with non-Python lines replaced."""
        with warnings.catch_warnings(action="ignore"):
            nodes = list(ast.walk(ast.parse(re.sub("\r\n?", "\n", parsable or source))))
        findings = [finding for node in nodes for finding in self._read_import(node)]
        inner = {node.value for node in nodes if isinstance(node, ast.Attribute)}
        findings += [finding for node in nodes if node not in inner for finding in self._read_use(node)]
        findings += [finding for node in nodes if isinstance(node, ast.Call) for finding in self._read_call(node)]
        findings += [finding for node in nodes for finding in self._read_handlers(node)]
        return _rewritten(source, nodes), sorted(set(findings))

    def _read_import(self, node: ast.AST) -> Iterator[tuple[int, str]]:
        if not isinstance(node, ast.Import | ast.ImportFrom) or _is_relative(node):
            return
        for alias in node.names:
            if isinstance(node, ast.ImportFrom):
                path = f"{node.module}.{alias.name}".removesuffix(".*")
                name, meaning = alias.asname or alias.name, path
            else:
                path = alias.name
                root = alias.name.partition(".")[0]
                name, meaning = (alias.asname, path) if alias.asname else (root, root)
            if path.partition(".")[0] == "openai":
                self.from_openai.add(name)
            if _is_ours(path) or path.partition(".")[0] in _LATER_PACKAGES:
                self.imported[name] = meaning
                problem = _look_up(path)
                if isinstance(problem, _Missing):
                    yield alias.lineno, problem.text

    def _read_use(self, node: ast.AST) -> Iterator[tuple[int, str]]:
        if not isinstance(node, ast.Name | ast.Attribute):
            return
        if not isinstance(node.ctx, ast.Load):  # Assigning to a name needs only its owner.
            node = node.value if isinstance(node, ast.Attribute) else ast.Constant(None)
        problem = self._value_of(node)
        if isinstance(problem, _Missing):
            yield node.lineno, problem.text

    def _read_call(self, call: ast.Call) -> Iterator[tuple[int, str]]:
        name = getattr(call.func, "attr", None) or getattr(call.func, "id", None)
        text = call.args[0].value if call.args and isinstance(call.args[0], ast.Constant) else None
        if name in _TAKE_MODULE_NAMES and isinstance(text, str) and text.partition(".")[0] == OLD:
            yield call.lineno, f"The string {text!r} names a module: change {OLD} to {NEW} in it by hand."
        path = self._path_of(call.func)
        known = _keywords_of(path) if path else None
        if path and known is not None:
            for keyword in call.keywords:
                if keyword.arg and keyword.arg not in known:
                    yield keyword.lineno, f"agentflow's {path.rpartition('.')[2]} has no `{keyword.arg}` argument."

    def _read_handlers(self, node: ast.AST) -> Iterator[tuple[int, str]]:
        if not (self.imported and isinstance(node, ast.Try | ast.TryStar)):
            return
        types = [handler.type for handler in node.handlers if handler.type is not None]
        caught = [one for given in types for one in (given.elts if isinstance(given, ast.Tuple) else [given])]
        if any(isinstance(found, type) and issubclass(found, ModelError) for found in map(self._value_of, caught)):
            return
        for one in caught:
            if (name := ast.unparse(one)).partition(".")[0] in self.from_openai:
                yield one.lineno, f"`except {name}` does not catch an agent's errors: catch agentflow.ModelError too."

    def _value_of(self, node: ast.AST) -> object:
        path = self._path_of(node)
        return path and _look_up(path)

    def _path_of(self, node: ast.AST) -> str | None:
        parts: list[str] = []
        while isinstance(node, ast.Attribute):
            parts.insert(0, node.attr)
            node = node.value
        root = self.imported.get(node.id) if isinstance(node, ast.Name) else None
        return root and ".".join([root, *parts])


def _is_relative(node: ast.Import | ast.ImportFrom) -> bool:
    return isinstance(node, ast.ImportFrom) and node.level > 0


def _is_ours(path: str) -> bool:
    """Migrated imports count too, so that a second run lists what is still to do."""
    return path.partition(".")[0] in (OLD, NEW)


@dataclass(frozen=True)
class _Missing:
    text: str


@cache
def _look_up(path: str) -> object:
    """What agentflow has at this path. None for the members of a class, which only a run would show."""
    root, *parts = path.split(".")
    if root in _LATER_PACKAGES:
        return _Missing(
            f"`{root}` is from AutoGen 0.4 or later. agentflow has the API of 0.2, so rewrite this by hand."
        )
    found: object = importlib.import_module(NEW)
    for length, part in enumerate(parts, 1):
        if not isinstance(found, ModuleType):
            return None
        below = ".".join(parts[:length])
        if advice := advice_for(below):
            return _Missing(f"`{below}` is left out. {advice}")
        try:
            found = getattr(found, part) if hasattr(found, part) else importlib.import_module(f"{NEW}.{below}")
        except ImportError:
            return _Missing(f"agentflow has no `{below}`.")
    return found


def _keywords_of(path: str) -> set[str] | None:
    """None if any keyword may be right."""
    found = _look_up(path)
    try:
        parameters = inspect.signature(found).parameters.values()  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return None
    return None if any(p.kind is p.VAR_KEYWORD for p in parameters) else {p.name for p in parameters}


def _rewritten(source: str, nodes: list[ast.AST]) -> str:
    lines, starts = lines_of(source), [0]
    for line in lines:
        starts.append(starts[-1] + len(line))

    def position(line: int | None, utf8_column: int | None) -> int:
        index = (line or 1) - 1
        return starts[index] + len(lines[index].encode()[:utf8_column].decode())

    edits: list[tuple[int, str, str]] = []
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and not node.level and str(node.module).partition(".")[0] == OLD:
            edits.append((source.index(OLD, position(node.lineno, node.col_offset)), OLD, NEW))
        for alias in node.names if isinstance(node, ast.Import) else ():
            if alias.name.partition(".")[0] == OLD:
                edits.append((position(alias.lineno, alias.col_offset), OLD, NEW))
                if alias.asname is None:  # The rest of the program goes on saying `autogen`.
                    binding = f" as {OLD}" if alias.name == OLD else f", {NEW} as {OLD}"
                    edits.append((position(alias.end_lineno, alias.end_col_offset), "", binding))
    for start, old, new in sorted(edits, reverse=True):
        source = source[:start] + new + source[start + len(old) :]
    return source
