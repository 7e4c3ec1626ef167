"""Running stages under `torch.compile`, with one graph for all the blocks that are alike."""

import ast
import functools
import types
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

from torch import nn

from autopart.compat import internals
from autopart.ir.module_paths import is_list_member, is_within
from autopart.ops.compiled_function import Compiled
from autopart.runtime.compiler import outlining
from autopart.runtime.compiler.definitions import ClassSource, Definitions, forward_of, meaning_of


class StageCompiler:
    """Compiles the stages of one bundle, which share the graphs of their blocks."""

    def __init__(self) -> None:
        self.definitions = Definitions()
        self._compiled: dict[Hashable, Compiled] = {}
        self._classes: dict[Hashable, type[nn.Module]] = {}

    def compile(self, stage: nn.Module, opaque: Collection[str], wrapped: Collection[str]) -> None:
        """Give a stage and its blocks a new `forward`. Each is compiled when it is first called.

        The modules at the paths in `opaque` stay eager. Those in `wrapped` are called from eager
        code, so that a recomputation or FSDP's hooks can be put around them.
        """
        modules = dict(stage.named_modules())
        generated = {p: m for p, m in modules.items() if type(m) in self.definitions.sources}
        ours = {p: m for p, m in generated.items() if not any(is_within(p, o) for o in opaque)}
        kinds = {path: self._kind(module) for path, module in ours.items()}
        blocks = _blocks(kinds, {*opaque, *wrapped} & modules.keys())
        around = {"", *(outer for path in blocks for outer in _ancestors(path))}
        apart = (blocks | around) - {""}
        for path in (path for path in ours if path in blocks | around):
            module, original = ours[path], type(ours[path])
            inner = (each.removeprefix(path) for each in apart if path in _ancestors(each))
            # Blocks that are alike need one class, since dynamo tells modules apart by theirs.
            if (key := (kinds[path], frozenset(inner))) not in self._classes:
                if path in around:
                    others = {modules[each] for each in apart}
                    forward = self._around_blocks(module, kinds[path], others, is_stage=not path)
                else:
                    forward = self._in_one_graph(original, kinds[path])
                members = {"forward": forward, "__module__": original.__module__}
                bases = (original,) if path else (original, UnusedResults)
                self._classes[key] = type(original.__name__, bases, members)
            module.__class__ = self._classes[key]

    def _kind(self, module: nn.Module) -> Hashable:
        """Return what is equal for modules that one graph can serve."""
        children = dict(module.named_children())
        if source := self.definitions.sources.get(type(module)):
            # A stage may hang more on a block, as T5's first gets the table of the position bias.
            named = {node.attr for node in ast.walk(source.tree) if isinstance(node, ast.Attribute)}
            children = {name: child for name, child in children.items() if name in named}
        tensors = [item for own in internals.own_tensors(module) for item in own.values()]
        return (
            type(module),
            *(item for item in vars(module).items() if isinstance(item[1], int | float | tuple)),
            *(tensor.shape for tensor in tensors if tensor is not None),
            *((name, self._kind(child)) for name, child in children.items()),
        )

    def _shared(self, key: Hashable, function: Callable[..., Any], name: str) -> Compiled:
        if key not in self._compiled:
            self._compiled[key] = Compiled(function, name)
        return self._compiled[key]

    def _in_one_graph(self, original: type[nn.Module], kind: Hashable) -> Callable[..., Any]:
        compiled = self._shared(kind, original.forward, original.__name__)

        @functools.wraps(original.forward)
        def forward(*args: Any, **kwargs: Any) -> Any:
            return compiled(*args, **kwargs)

        return forward

    def _around_blocks(
        self, module: nn.Module, kind: Hashable, apart: Collection[nn.Module], is_stage: bool
    ) -> Callable[..., Any]:
        source = self.definitions.sources[type(module)]
        forward = forward_of(source.tree)
        if forward is None or not outlining.can_outline(forward):
            return type(module).forward
        owner = forward.args.args[0].arg

        def calls_one(statement: ast.stmt) -> bool:
            called = (node.func for node in ast.walk(statement) if isinstance(node, ast.Call))
            looped = (node.iter for node in ast.walk(statement) if isinstance(node, ast.For))
            return any(_module_at(item, owner, module) in apart for item in (*called, *looped))

        outline = outlining.Outline(forward, calls_one, is_stage)
        setattr(source.module, outlining.DETACHED, outlining.detached)
        parts = []
        for part in outline.parts:
            reads_module = any(formal.arg == owner for formal in part.args.args)
            key = meaning_of(part, source.meanings), kind if reads_module else None
            name = f"{source.tree.name} from line {part.lineno}"
            parts.append(self._shared(key, _defined(part, source), name))
        formals = ", ".join(part.name for part in outline.parts)
        maker: Any = ast.parse(f"def make({formals}): return forward").body[0]
        maker.body.insert(0, outline.driver)
        return _defined(maker, source)(*parts)


class UnusedResults:
    """Lets the caller of a compiled stage say from which results backward will not start."""

    unused_results: Collection[int] = ()

    def is_result_unused(self, positions: Sequence[int]) -> bool:
        return all(position in self.unused_results for position in positions)


def _defined(function: ast.FunctionDef, source: ClassSource) -> types.FunctionType:
    """Return a function as if a stage file had defined it."""
    made: dict[str, Any] = {}
    code = compile(ast.Module([function], []), source.module.__file__ or "", "exec")
    exec(code, vars(source.module), made)
    return made[function.name]


def _ancestors(path: str) -> list[str]:
    names = path.split(".") if path else []
    return [".".join(names[:length]) for length in range(len(names))]


def _blocks(kinds: dict[str, Hashable], given: set[str]) -> set[str]:
    """Return the given paths, and the outermost members of lists that are not lists themselves."""
    numbered = [path for path in kinds if is_list_member(path)]
    members = [(path.rpartition(".")[0], kinds[path]) for path in numbered]
    repeated = [p for p, member in zip(numbered, members, strict=True) if members.count(member) > 1]
    around = {outer for path in (*repeated, *given) for outer in _ancestors(path)}
    found = given | {path for path in numbered if path not in around}
    whole = found - around
    return {path for path in found if whole.isdisjoint(_ancestors(path))}


def _module_at(expression: ast.expr, owner: str, module: nn.Module) -> nn.Module | None:
    """Return the innermost module on a path such as `self.layers["3"].values()`."""
    if isinstance(expression, ast.Name):
        return module if expression.id == owner else None
    if isinstance(expression, ast.Call):
        inner = (_module_at(item, owner, module) for item in (expression.func, *expression.args))
        return next((item for item in inner if item is not None), None)
    if not isinstance(expression, ast.Attribute | ast.Subscript):
        return None
    outer = _module_at(expression.value, owner, module)
    if outer is None:
        return None
    if isinstance(expression, ast.Attribute):
        name = expression.attr
    else:
        name = str(expression.slice.value) if isinstance(expression.slice, ast.Constant) else ""
    return internals.own_modules(outer).get(name, outer)
