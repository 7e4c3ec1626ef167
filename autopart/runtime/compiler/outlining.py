"""Moving the lines of a `forward` that lie between its blocks into functions of their own.

Dynamo would copy a block's code into its caller's graph for each call, and it abandons a whole
function if told to stop inside a loop. So the loops stay in Python, and the parts are compiled.
"""

import ast
import copy
import itertools
from collections.abc import Callable, Collection, Iterable
from typing import Any

from torch import Tensor

from autopart.pysource.module_lines import WEIGHTS_CHECK

DETACHED = "_autopart_detached"  # the name under which the parts look for `detached`
IS_UNUSED = "is_result_unused"  # a stage's method, which takes positions among its results
# These capture variables, or leave a function in a way that a part could not pass on.
_UNMOVABLE = (
    ast.FunctionDef | ast.ClassDef | ast.Lambda | ast.GeneratorExp | ast.Global | ast.Nonlocal
) | (ast.Yield | ast.YieldFrom | ast.Delete | ast.Try | ast.Import | ast.ImportFrom | ast.Match)
_WORK = ast.Call | ast.BinOp | ast.UnaryOp


def detached(result: Any, is_unused: bool) -> Any:
    """Detach an unused result. Compiled code would run backward from it too, with zeros."""
    return result.detach() if is_unused and isinstance(result, Tensor) else result


def can_outline(forward: ast.FunctionDef) -> bool:
    nodes = list(_nodes(forward.body))
    uses_super = any(isinstance(node, ast.Name) and node.id == "super" for node in nodes)
    return not uses_super and not any(isinstance(node, _UNMOVABLE) for node in nodes)


class Outline:
    """Splits a `forward` into `parts` to compile, and an eager `driver` that calls them."""

    def __init__(
        self, forward: ast.FunctionDef, stays: Callable[[ast.stmt], bool], is_stage: bool
    ) -> None:
        """`stays` picks the statements that call a block."""
        self.driver, self._stays = copy.deepcopy(forward), stays
        self.parts: list[ast.FunctionDef] = []
        self._results: dict[str, list[int]] = {}  # a stage's, by the variable that holds each
        self._return: ast.Return | None = None
        if is_stage:
            self._name_results()
        formals = {node.arg for node in ast.walk(forward.args) if isinstance(node, ast.arg)}
        self._variables = formals | _names(self.driver.body, ast.Store)
        body = self._outlined(self.driver.body, set(), set())
        unset = sorted(self._variables - formals)  # a part takes them even where it does not read
        self.driver.body = [*(_parsed(f"{name} = None", forward) for name in unset), *body]

    def _name_results(self) -> None:
        """Make the one `return` hold nothing but variables."""
        returns = [node for node in _nodes(self.driver.body) if isinstance(node, ast.Return)]
        body = self.driver.body
        while isinstance(body[-1], ast.With):
            body = body[-1].body
        if returns != body[-1:] or returns[0].value is None:
            return
        self._return, returned = returns[0], returns[0].value
        items = returned.elts if isinstance(returned, ast.Tuple) else [returned]
        names = []
        for position, item in enumerate(items):
            names.append(item.id if isinstance(item, ast.Name) else f"_result_{position}")
            self._results.setdefault(names[-1], []).append(position)
            if not isinstance(item, ast.Name):
                body.insert(-1, _parsed(f"{names[-1]} = {ast.unparse(item)}", item))
        text = _tuple(names) if isinstance(returned, ast.Tuple) else names[0]
        self._return.value = _parsed(text, returned).value

    def _outlined(self, body: list[ast.stmt], read: set[str], used: set[str]) -> list[ast.stmt]:
        """`read` are the variables that later lines read, and `used` those not only returned."""
        found: list[ast.stmt] = []
        for is_staying, group in itertools.groupby(reversed(body), self._is_staying):
            backwards = list(group)
            for run in [[each] for each in backwards] if is_staying else [backwards[::-1]]:
                before = _live(run, read), _live(run, used, ignored=self._return)
                if is_staying and isinstance(run[0], ast.If | ast.With):
                    run[0].body = self._outlined(run[0].body, read, used)
                if is_staying and isinstance(run[0], ast.If):
                    run[0].orelse = self._outlined(run[0].orelse, read, used)
                does_work = any(isinstance(node, _WORK) for node in _nodes(_unchecked(run)))
                found[:0] = [self._part(run, read, used)] if does_work and not is_staying else run
                read, used = before
        return found

    def _is_staying(self, statement: ast.stmt) -> bool:
        nested = (node for node in ast.walk(statement) if node is not statement)
        has_exit = statement is self._return or any(isinstance(n, ast.Return) for n in nested)
        return has_exit or ast.unparse(statement) == WEIGHTS_CHECK or self._stays(statement)

    def _part(self, run: list[ast.stmt], read: set[str], used: set[str]) -> ast.stmt:
        """Make a function of some statements, and return the statement that calls it."""
        name, does_return = f"_part_{len(self.parts)}", isinstance(run[-1], ast.Return)
        outputs = [] if does_return else sorted(_names(run, ast.Store) & read)
        inputs = sorted(_live(run, set(outputs)) & self._variables)
        flags = {each: f"_is_unused_{each}" for each in outputs if each not in used}
        part = _parsed(f"def {name}({', '.join([*inputs, *flags.values()])}): pass", run[0])
        part.body = list(run)
        part.end_lineno = run[-1].end_lineno
        self.parts.append(part)
        owner = self.driver.args.args[0].arg
        asked = (f"{owner}.{IS_UNUSED}({self._results[each]})" for each in flags)
        call = f"{name}({', '.join([*inputs, *asked])})"
        if does_return:
            return _parsed(f"return {call}", run[0])
        returned = (f"{DETACHED}({o}, {flags[o]})" if o in flags else o for o in outputs)
        part.body.append(_parsed(f"return {_tuple(returned)}", run[-1]))
        return _parsed(f"{_tuple(outputs)} = {call}", run[0])


def _unchecked(run: list[ast.stmt]) -> Iterable[ast.stmt]:
    """Leave out each `if` that only raises, which is not worth a graph of its own."""
    for each in run:
        if not (
            isinstance(each, ast.If) and isinstance(each.body[0], ast.Raise) and not each.orelse
        ):
            yield each


def _tuple(items: Iterable[str]) -> str:
    return "(" + "".join(f"{item}, " for item in items) + ")"


def _parsed(text: str, beside: ast.AST) -> Any:
    """Return a statement that tracebacks show at the place of another."""
    statement = ast.parse(text).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, beside)
    return statement


def _nodes(trees: Iterable[ast.AST]) -> Iterable[ast.AST]:
    return (node for tree in trees for node in ast.walk(tree))


def _names(trees: Iterable[ast.AST], use: type[ast.expr_context]) -> set[str]:
    return {n.id for n in _nodes(trees) if isinstance(n, ast.Name) and isinstance(n.ctx, use)}


def _live(
    body: Collection[ast.stmt], after: set[str], ignored: ast.Return | None = None
) -> set[str]:
    """Return the names whose values before some statements may be read in them or after them."""
    live = set(after)
    for statement in reversed(list(body)):
        if isinstance(statement, ast.If):
            sides = (_live(side, live, ignored) for side in (statement.body, statement.orelse))
            live = _names([statement.test], ast.Load).union(*sides)
        elif isinstance(statement, ast.With):
            live = _live(statement.body, live, ignored) | _names(statement.items, ast.Load)
        elif isinstance(statement, ast.Assign):
            live = (live - _names(statement.targets, ast.Store)) | _names([statement], ast.Load)
        elif statement is not ignored:  # `x += 1` reads what it stores
            updated = (n.target for n in ast.walk(statement) if isinstance(n, ast.AugAssign))
            live |= _names([statement], ast.Load) | _names(updated, ast.Store)
    return live
