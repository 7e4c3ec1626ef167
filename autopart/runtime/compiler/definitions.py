"""Finding the classes and functions that several stage files define alike."""

import ast
import re
import types
from collections.abc import Hashable
from typing import Any, NamedTuple


class ClassSource(NamedTuple):
    """The source of a class in a stage file."""

    tree: ast.ClassDef
    module: types.ModuleType
    meanings: dict[str, Hashable]  # of that file's names; equal wherever they do the same


class Definitions:
    """Makes the files use one class for each that they share, so that it is compiled once."""

    def __init__(self) -> None:
        self._first: dict[Hashable, Any] = {}
        self.sources: dict[type, ClassSource] = {}

    def add(self, module: types.ModuleType, text: bytes) -> None:
        """Take a file that has been imported, and of which nothing has been built yet."""
        statements = ast.parse(text).body
        meanings = _meanings(statements, module)
        for statement in statements:
            if isinstance(statement, ast.ClassDef | ast.FunctionDef):
                own = vars(module).get(statement.name)
                first = self._first.setdefault(meanings[statement.name], own)
                setattr(module, statement.name, first)
                if isinstance(statement, ast.ClassDef) and _is_defined_by(first, statement, module):
                    self.sources[first] = ClassSource(statement, module, meanings)


def _is_defined_by(item: Any, statement: ast.ClassDef, module: types.ModuleType) -> bool:
    """Say whether a class and its `forward` are still as the statement made them."""
    code = getattr(getattr(item, "forward", None), "__code__", None)
    if not isinstance(item, type) or code is None or code.co_filename != module.__file__:
        return False
    forward = forward_of(statement)
    return forward is not None and forward.lineno == code.co_firstlineno


def forward_of(tree: ast.ClassDef) -> ast.FunctionDef | None:
    methods = (item for item in reversed(tree.body) if isinstance(item, ast.FunctionDef))
    forward = next((method for method in methods if method.name == "forward"), None)
    return None if forward is None or forward.decorator_list else forward


def meaning_of(tree: ast.AST, meanings: dict[str, Hashable]) -> Hashable:
    """Return what is equal for two fragments of code only if they do the same."""

    def described(item: Any) -> Hashable:
        if isinstance(item, list):
            return tuple(map(described, item))
        if not isinstance(item, ast.AST):
            return repr(item)
        if isinstance(item, ast.Name) and item.id in meanings:
            return _stem(item.id), meanings[item.id]
        if isinstance(item, ast.ClassDef):
            parts = item.bases, item.keywords, item.decorator_list, item.body
            return _stem(item.name), *map(described, parts)
        return type(item), *(described(field) for _, field in ast.iter_fields(item))

    return described(tree)


def _stem(name: str) -> str:
    """Strip the number that tells classes of one name apart. It differs from file to file."""
    return re.sub(r"_\d+$", "", name)


def _meanings(statements: list[ast.stmt], module: types.ModuleType) -> dict[str, Hashable]:
    # A name that is used before its definition, or bound in any other way, is this file's own.
    found: dict[str, Hashable] = {name: (module.__name__, name) for name in vars(module)}
    if not all(map(_only_defines, statements)):
        return found
    for statement in statements:
        if isinstance(statement, ast.ClassDef | ast.FunctionDef):
            others = {name: item for name, item in found.items() if name != statement.name}
            found[statement.name] = meaning_of(statement, others)
        elif isinstance(statement, ast.Assign):
            found |= dict.fromkeys(map(ast.unparse, statement.targets), ast.dump(statement.value))
        elif isinstance(statement, ast.Import | ast.ImportFrom):
            for alias in statement.names:
                name = alias.asname or alias.name.partition(".")[0]
                found[name] = id(vars(module).get(name))
    return found


def _only_defines(statement: ast.stmt) -> bool:
    """Say whether a statement only binds a name. Any other could change a finished class."""
    if isinstance(statement, ast.Assign):
        is_named = all(isinstance(target, ast.Name) for target in statement.targets)
        return is_named and _is_number(statement.value)
    if isinstance(statement, ast.Expr):
        return isinstance(statement.value, ast.Constant)
    return isinstance(statement, ast.ClassDef | ast.FunctionDef | ast.Import | ast.ImportFrom)


def _is_number(tree: ast.expr) -> bool:
    kinds = ast.Constant | ast.BinOp | ast.UnaryOp | ast.operator | ast.unaryop
    return all(isinstance(node, kinds) for node in ast.walk(tree))
