"""One stage's source file, and the ports through which it is called."""

import re
import sys
from collections.abc import Mapping, Sequence

from torch import Tensor

from autopart.codegen import recomputed_regions
from autopart.codegen.classes import ClassWriter
from autopart.codegen.conditions import Flags
from autopart.codegen.division import ModuleOps
from autopart.codegen.frames import nest
from autopart.codegen.naming import ValueNames
from autopart.compat import internals
from autopart.errors import CaptureError
from autopart.ir.graph import Graph
from autopart.ir.manifest import Port, StagePorts
from autopart.ir.opaque import Import
from autopart.kernels.standalone_calls import definitions, is_standalone
from autopart.ops import operators

_IMPORTS = (
    (r"\bmath\.", "import math"),
    (r"\boperator\.", "import operator"),
    (r"\btorch\.", "import torch"),
    (r"\bF\.", "import torch.nn.functional as F"),
)
_FOR_COPIED_CODE = (
    (": Any", "from typing import Any"),
    (": Callable", "from collections.abc import Callable"),
    (": Sequence", "from collections.abc import Sequence"),
    ("DeviceMesh", "from torch.distributed.device_mesh import DeviceMesh"),
    (
        "DTensor",
        "from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard",
    ),
)


class GeneratedModule:
    """A generated module: a stage, or the one that takes totals."""

    def __init__(
        self,
        graph: Graph,
        flags: Flags,
        names: ValueNames,
        share: ModuleOps,
        class_name: str,
        constants: Mapping[str, Tensor],
    ) -> None:
        self.graph, self.share, self.flags, self.class_name = graph, share, flags, class_name
        root = nest(graph, share.ops, share.results, share.recomputed)
        self._writer = ClassWriter(graph, flags, names, root, class_name, constants)
        self.loading, self.has_tensors = self._writer.loading, bool(self._writer.state)
        self.state = self._writer.state
        self.imports = list(dict.fromkeys(i for c in self._writer.opaque_code for i in c.imports))
        self.arguments = self._writer.forward.parameters
        self.results = {value: names.crossing[value] for value in share.results}
        self.recomputes_ops = any(op.recomputed for op in share.ops)
        self.libraries = _libraries(graph, share)
        self.helpers = definitions(share.ops, ["own_features"] if self.loading.has_parts else [])

    @property
    def outside(self) -> list[str]:
        """The modules that it imports, other than torch's and Python's own."""
        names = {*self.libraries, *(each.module for each in self.imports)}
        included = {"torch", *sys.stdlib_module_names} - {i.module for i in self.imports if i.file}
        return sorted(name for name in names if name.partition(".")[0] not in included)

    def ports(self, readers: Mapping[int, Sequence[int]]) -> StagePorts:
        graph, presence = self.graph, self.flags.presence
        results = []
        for value, name in self.results.items():
            described, variants = graph.values[value], presence.get(value, self.flags.everything)
            results.append(
                Port(
                    name=name,
                    value=value,
                    dtype=described.dtype,
                    shape=described.shape,
                    variants=variants,
                    needs_grad=described.needs_grad,
                    order=described.order,
                    readers=tuple(readers.get(value, ())),
                    other_shapes=described.other_shapes,
                )
            )
        arguments = {
            name: graph.inputs.get(need, need) if isinstance(need, int) else need
            for name, need in self.arguments.items()
        }
        opaque = {op.opaque.module for op in self.share.ops if op.opaque and op.opaque.module}
        state = {
            name: graph.parts[value].whole if value in graph.parts else value
            for name, value in self.state.items()
        }
        return StagePorts(arguments, tuple(results), state, tuple(sorted(opaque)))

    def source(self, docstring: str) -> str:
        helpers = list(self.helpers.values())
        loading = self.loading.definitions()
        body = "\n\n\n".join([*helpers, *self._writer.definitions, *loading])
        copied = "".join([*helpers, *loading[-2:]])
        typing = [line for name, line in _FOR_COPIED_CODE if name in copied]
        typing += [recomputed_regions.IMPORT] if self.recomputes_ops else []
        imports = "\n".join([*typing, _imports_for(body, self.libraries, self.imports)])
        return f'"""{docstring}\n"""\n\n{imports}\n\n\n{body}\n'


def _imports_for(body: str, libraries: Sequence[str], imports: Sequence[Import]) -> str:
    code = re.sub(r'"(?:[^"\\\n]|\\.)*"', "", body)
    lines = [line for pattern, line in _IMPORTS if re.search(pattern, code)]
    standard = [line for line in lines if "torch" not in line]
    others = [line for line in lines if "torch" in line]
    others += [f"import {library}  # noqa: F401" for library in libraries]
    others.append(
        "from torch import Tensor, nn" if re.search(r"\bTensor\b", code) else "from torch import nn"
    )
    others += [str(each) for each in imports if not each.file]
    own = sorted(str(each) for each in imports if each.file)
    own = ["# isort: split", *own] if own else []
    return "\n\n".join("\n".join(group) for group in (standard, others, own) if group)


def _libraries(graph: Graph, share: ModuleOps) -> list[str]:
    """Return the modules that define the custom ops in a share."""
    found = set()
    for op in share.ops:
        is_custom = "." in op.target and not op.target.startswith(("aten.", "prims."))
        if is_custom and not operators.is_python(op.target) and not is_standalone(op):
            library = internals.defining_module(op.target)
            if library in (None, "__main__") or not re.fullmatch(r"[\w.]+", library or ""):
                raise CaptureError(
                    f"{graph.calls[op.call].path or 'The model'} uses the custom op {op.target}, "
                    "and a stage file cannot tell what to import for it. Define it with "
                    "torch.library.custom_op, in a module that can be imported."
                )
            found.add(library)
    return sorted(filter(None, found))
