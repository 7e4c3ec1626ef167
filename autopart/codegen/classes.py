"""A stage's tree of modules -> class definitions, one for all modules that are alike."""

import dataclasses

from torch import nn

from autopart.codegen.code import attribute, indented, quoted
from autopart.codegen.conditions import Flags
from autopart.codegen.frames import Frame
from autopart.codegen.functions import Function, FunctionWriter
from autopart.common.names import identifier, is_identifier, unique
from autopart.schema.graph import Graph
from autopart.schema.interface import StateTensor


@dataclasses.dataclass
class _Node:
    path: str
    children: dict[str, "_Node"] = dataclasses.field(default_factory=dict)
    tensors: dict[str, int] = dataclasses.field(default_factory=dict)
    methods: dict[str, str] = dataclasses.field(default_factory=dict)  # source -> name
    frames: list[Frame] = dataclasses.field(default_factory=list)


class ClassWriter:
    def __init__(self, graph: Graph, flags: Flags, root: Frame, name: str) -> None:
        self._graph, self._flags = graph, flags
        self._root = _Node("")
        self._callees: dict[Frame, tuple[str, Function | None]] = {}
        self._classes: dict[tuple[str, str], str] = {}  # (original name, body) -> name
        self._taken = {name}
        self._ops_in_call = [0] * len(graph.calls)
        for op in graph.ops:
            for call in graph.call_chain(op.call) if op.scope == "placed" else ():
                self._ops_in_call[call] += 1
        self.state: dict[str, int] = {}  # the value behind each parameter and buffer, by its path

        for frame in (root, *root.descendants()):
            self._node(frame.path).frames.append(frame)
        self.forward = self._method(root)[1]
        body = self._class_body(self._root)
        self.definitions = [
            *(f"class {given}(nn.Module):\n{text}" for (_, text), given in self._classes.items()),
            f"class {name}(nn.Module):\n{body}",
        ]

    def reach(self, start: str, path: str) -> str:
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
        is_list = module is not None and module.class_name in (
            "ModuleList",
            "ModuleDict",
            "Sequential",
        )
        return is_list and not node.frames and not hasattr(nn.ModuleDict, key)

    def _method(self, frame: Frame) -> tuple[str, Function]:
        function = FunctionWriter(self._graph, self._flags, self, frame).write()
        methods = self._node(frame.path).methods
        source = "\n".join([f"{function.signature}:", *indented(function.lines)])
        return methods.setdefault(source, unique("forward", methods.values())), function

    def _constructor(self, node: _Node) -> str:
        state, module = self._graph.interface.state, self._graph.modules[node.path]
        if any(frame.is_layer for frame in node.frames):
            for value, tensor in state.items():
                self.state |= {n: value for n in tensor.names if n.rpartition(".")[0] == node.path}
            return module.layer
        if (
            node.children
            and not node.tensors
            and all(self._is_container(node, k) for k in node.children)
        ):
            members = {key: self._constructor(child) for key, child in node.children.items()}
            keys, first = list(members), next(iter(members))
            counts_up = first.isdigit() and keys == [str(int(first) + n) for n in range(len(keys))]
            if counts_up and len(members) > 1 and len(set(members.values())) == 1:
                indices = f"range({first}, {int(keys[-1]) + 1})".replace("(0, ", "(")
                return f"nn.ModuleDict({{str(index): {members[first]} for index in {indices}}})"
            return (
                f"nn.ModuleDict({{{', '.join(f'{quoted(k)}: {v}' for k, v in members.items())}}})"
            )

        key = (module.class_name, self._class_body(node))
        if key not in self._classes:
            placed = sum(op.scope == "placed" for frame in node.frames for op in frame.ops)
            is_part = placed < sum(
                self._ops_in_call[call] for call in {f.call for f in node.frames}
            )
            stem = identifier(
                module.class_name[:1].upper() + module.class_name[1:] + "Part" * is_part
            )
            self._classes[key] = unique(stem, self._taken)
            self._taken.add(self._classes[key])
        return f"{self._classes[key]}()"

    def _class_body(self, node: _Node) -> str:
        setup = []
        for key, value in node.tensors.items():
            self.state[_join(node.path, key)] = value
            setup.append(_register(key, self._graph.interface.state[value]))
        for key, child in node.children.items():
            built = self._constructor(child)
            setup.append(
                f"self.{key} = {built}"
                if is_identifier(key)
                else f"self.add_module({quoted(key)}, {built})"
            )
        methods = [f"def {name}{source}" for source, name in node.methods.items()]
        if setup:
            methods.insert(
                0,
                "\n".join(
                    ["def __init__(self) -> None:", *indented(["super().__init__()", *setup])]
                ),
            )
        return "\n".join(indented("\n\n".join(methods).split("\n")))


def _join(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key


def _register(key: str, tensor: StateTensor) -> str:
    dtype = f", dtype=torch.{tensor.dtype}" * (tensor.dtype != "float32")
    empty = f"torch.empty({', '.join(map(str, tensor.shape)) or '()'}{dtype})"
    if tensor.kind != "parameter":
        unsaved = ", persistent=False" * (not tensor.in_checkpoint)
        return f"self.register_buffer({quoted(key)}, {empty}{unsaved})"
    parameter = f"nn.Parameter({empty}{', requires_grad=False' * (not tensor.trainable)})"
    return (
        f"self.{key} = {parameter}"
        if is_identifier(key)
        else f"self.register_parameter({quoted(key)}, {parameter})"
    )
