"""A stage's tree of modules -> class definitions, one for all modules that are alike."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor, nn

from autopart.codegen.code import attribute
from autopart.codegen.conditions import Flags
from autopart.codegen.expressions import Function
from autopart.codegen.families import Class, define, reference
from autopart.codegen.frames import Frame
from autopart.codegen.functions import FunctionWriter
from autopart.codegen.loading import Loading
from autopart.codegen.naming import ValueNames
from autopart.codegen.statements import as_range
from autopart.ir.graph import Graph
from autopart.ir.module_paths import is_number, is_within
from autopart.ir.opaque import INDEX
from autopart.pysource.module_lines import child_line, indented, init_line, tensor_line
from autopart.pysource.names import quoted, unique

_LISTS = ("ModuleList", "ModuleDict", "Sequential")
_HERE = "\0"  # in a line of setup, the module that it is about
_MOST_IN_A_DICT = 2


@dataclasses.dataclass
class _Node:
    path: str
    children: dict[str, "_Node"] = dataclasses.field(default_factory=dict)
    tensors: dict[str, int] = dataclasses.field(default_factory=dict)
    methods: dict[str, str] = dataclasses.field(default_factory=dict)  # source -> name
    frames: list[Frame] = dataclasses.field(default_factory=list)
    hoisted: dict[str, None] = dataclasses.field(default_factory=dict)  # layers that it adds below


class _Built(NamedTuple):
    expression: str
    setup: tuple[str, ...] = ()  # lines that then fill it


class ClassWriter:
    """Writes one stage's classes into `definitions`, and answers its methods as `Modules`."""

    def __init__(
        self,
        graph: Graph,
        flags: Flags,
        names: ValueNames,
        root: Frame,
        name: str,
        constants: Mapping[str, Tensor],
    ) -> None:
        self._graph, self._flags, self._names = graph, flags, names
        self._root = _Node("")
        self._callees: dict[Frame, tuple[str, Function | None]] = {}
        self._classes: dict[tuple[str, str], Class] = {}
        self._opaque = {w.module: w.code for w in graph.opaque_calls if w.module is not None}
        self.state: dict[str, int] = {}  # the value behind each parameter and buffer, by its path
        self._declared: set[str] = set()  # those of them that are in no standard layer
        self.opaque_code = [op.opaque.code for op in root.ops if op.opaque]

        frames = [root, *root.descendants()]
        self._hoisted = {
            f.path: _Node(f.path, frames=[f]) for f in frames if f.is_hoisted and f.is_layer
        }
        for frame in (frame for frame in frames if frame.path not in self._hoisted):
            self._node(frame.path).frames.append(frame)
        for path in (op.opaque.module for op in root.ops if op.opaque and op.opaque.module):
            self._node(path)
        self.forward = FunctionWriter(graph, flags, names, self, root).write()
        setup = self._all_setup(self._root)
        self.loading = Loading(graph, self.state, constants, self._declared)
        lines = indented([*self.loading.first_lines(), *self.forward.lines])
        forward = "\n".join([f"def forward{self.forward.signature}:", *lines])
        body = _class_body([*setup, *self.loading.setup()], [forward])
        classes, body = define(list(self._classes.values()), body, {name, *flags.reserved})
        self.definitions = [
            *dict.fromkeys(text for code in self.opaque_code for _, text in code.definitions),
            *classes,
            f"class {name}(nn.Module):\n{body}",
        ]

    def reach(self, start: str, path: str) -> str:
        if path in self._hoisted:
            self._node(start).hoisted[path] = None
            parent, _, key = path.rpartition(".")
            return attribute(self.reach(start, parent), key)
        node, text = self._node(start), "self"
        for key in path[len(start) :].lstrip(".").split(".") if path != start else ():
            text = (
                f"{text}[{quoted(key)}]" if self._is_container(node, key) else attribute(text, key)
            )
            node = node.children.setdefault(key, _Node(_join(node.path, key)))
        return text

    def tensor(self, start: str, name: str, value: int) -> str:
        path, _, key = name.rpartition(".")
        self._node(path).tensors[key] = value
        return attribute(self.reach(start, path), key)

    def callee(self, frame: Frame) -> tuple[str, Function | None]:
        if frame not in self._callees:
            self._callees[frame] = ("forward", None) if frame.is_layer else self._method(frame)
        return self._callees[frame]

    def siblings(self, path: str) -> list[str]:
        """Return the keys of the container that holds a module, if one does."""
        parent, _, key = path.rpartition(".")
        node = self._node(parent)
        return list(node.children) if self._is_container(node, key) else []

    def _node(self, path: str) -> _Node:
        node = self._root
        for key in path.split(".") if path else ():
            node = node.children.setdefault(key, _Node(_join(node.path, key)))
        return node

    def _is_container(self, node: _Node, key: str) -> bool:
        module = self._graph.modules.get(node.path)
        is_list = module is not None and (module.class_name in _LISTS or is_number(key))
        is_opaque = any(is_within(node.path, path) for path in self._opaque)
        return is_list and not node.frames and not is_opaque and not hasattr(nn.ModuleDict, key)

    def _method(self, frame: Frame) -> tuple[str, Function]:
        function = FunctionWriter(self._graph, self._flags, self._names, self, frame).write()
        methods = self._node(frame.path).methods
        source = "\n".join([f"{function.signature}:", *indented(function.lines)])
        return methods.setdefault(source, unique("forward", methods.values())), function

    def _build(self, node: _Node) -> _Built:
        module, opaque = self._graph.modules[node.path], self._opaque.get(node.path)
        if opaque or any(frame.is_layer for frame in node.frames):
            for value, tensor in self._graph.interface.state.items():
                self.state |= {name: value for name in tensor.names if is_within(name, node.path)}
            self.opaque_code += [opaque] if opaque else []
            return _Built(opaque.expression if opaque else module.layer)
        if not node.frames:
            return self._holder(node)

        is_part = any(frame.is_part for frame in node.frames)
        stem = module.class_name[:1].upper() + module.class_name[1:] + ("Part" if is_part else "")
        methods = [f"def {name}{source}" for source, name in node.methods.items()]
        body = _class_body(self._all_setup(node), methods)
        self._classes.setdefault((stem, body), Class(stem, body, [])).settings.append(module.sizes)
        name = reference(list(self._classes).index((stem, body)))
        return _Built(f"{name}({INDEX})" if init_line(True) in body else f"{name}()")

    def _holder(self, node: _Node) -> _Built:
        """Build a module that is never called, and only gives its contents their names."""
        listed = {k: child for k, child in node.children.items() if self._is_container(node, k)}
        others = _Node(
            node.path, {k: c for k, c in node.children.items() if k not in listed}, node.tensors
        )
        members = {key: self._build(child) for key, child in listed.items()}
        setup = self._setup(others, _HERE)
        if not members:
            return _Built("nn.Module()", tuple(setup))
        indices, first = as_range(list(members)), next(iter(members.values()))
        if indices and len(members) > 1 and set(members.values()) == {_Built(first.expression)}:
            each = first.expression.replace(INDEX, "index")
            return _Built(
                f"nn.ModuleDict({{str(index): {each} for index in {indices}}})", tuple(setup)
            )
        items = ", ".join(
            f"{quoted(k)}: {_bound(built.expression, k)}" for k, built in members.items()
        )
        if len(members) <= _MOST_IN_A_DICT and not any(built.setup for built in members.values()):
            return _Built(f"nn.ModuleDict({{{items}}})", tuple(setup))
        for built, group in itertools.groupby(members, key=members.__getitem__):
            keys = list(group)
            if len(keys) > 2 and not built.setup and (indices := as_range(keys)):
                each = built.expression.replace(INDEX, "index")
                setup += [f"for index in {indices}:", f"    {_HERE}[str(index)] = {each}"]
                continue
            for key in keys:
                member = f"{_HERE}[{quoted(key)}]"
                lines = [
                    f"{member} = {built.expression}",
                    *(t.replace(_HERE, member) for t in built.setup),
                ]
                setup += [_bound(line, key) for line in lines]
        return _Built("nn.ModuleDict()", tuple(setup))

    def _setup(self, node: _Node, owner: str) -> list[str]:
        lines = []
        for key, value in node.tensors.items():
            self.state[_join(node.path, key)] = value
            self._declared.add(_join(node.path, key))
            lines.append(tensor_line(key, self._graph.interface.state[value], owner))
        for key, child in node.children.items():
            built = self._build(child)
            own = [child_line(key, built.expression, owner)]
            own += [line.replace(_HERE, attribute(owner, key)) for line in built.setup]
            lines += [_bound(line, key) for line in own]
        return lines

    def _all_setup(self, node: _Node) -> list[str]:
        setup = self._setup(node, "self")
        for path in node.hoisted:
            parent, _, key = path.rpartition(".")
            built = self._build(self._hoisted[path]).expression
            setup.append(child_line(key, built, self.reach(node.path, parent)))
        return setup


def _class_body(setup: list[str], methods: list[str]) -> str:
    if setup:
        takes_index = any(INDEX in line for line in setup)
        lines = [init_line(takes_index), *indented(["super().__init__()", *setup])]
        methods = ["\n".join(lines).replace(INDEX, "index"), *methods]
    return "\n".join(indented(["\n\n".join(methods)]))


def _join(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key


def _bound(source: str, key: str) -> str:
    """Fill in a block's index, at the innermost list that it is in."""
    return source.replace(INDEX, key) if is_number(key) else source
