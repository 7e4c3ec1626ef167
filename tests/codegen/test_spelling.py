"""The source that an op is written as does what the op does, for all of torch's public ops."""

import itertools
import math
import warnings

import torch
import torch.nn.functional as F

from autopart.codegen.code import Code
from autopart.codegen.spelling import spell
from autopart.compat import internals
from autopart.ir.graph import Op, Ref, TorchName, Value

# These leave memory as it was, ask about it, or are for backends that trust their arguments.
LEFT_OUT = ("_", "empty", "new_empty", "resize", "set_", "as_strided", "data", "fbgemm", "mkldnn")
LEFT_OUT += ("quantize", "miopen", "cudnn", "sparse", "native_", "batch_norm_", "choose_qparams")
LEFT_OUT += ("to_mkldnn",)
NUMBERS = {"int": (1, 2, 0), "float": (0.3,), "number": (0.7,), "bool": (True, False)}
LAYOUTS = ["ffffffff", "fiffffff", "fvvvvvvv", "flvvvvvv", "ffvvvvvv", "fflvvvvv", "cwvvvvvv"]


def tensor(kind, seed):
    draw = torch.Generator().manual_seed(seed)
    shape = {"v": (3,), "l": (3,), "c": (3, 3, 3), "w": (3, 3, 1)}.get(kind, (3, 3))
    values = torch.rand(shape, generator=draw)
    return (values * 3).long() if kind in "il" else values


def options(argument):
    """Return some values for an argument, where `Ref` stands for a tensor."""
    kind = str(argument.type).removeprefix("Optional[").removesuffix("]")
    lists = {"List[int": ((1,), (3,), (1, 1)), "List[Tensor": ((Ref, Ref),), "Tensor": (Ref,)}
    is_enum = "dtype" in argument.name or argument.name in ("layout", "memory_format")
    return () if is_enum else (NUMBERS | lists).get(kind.removesuffix("]"), ())


def calls(overload):
    """Yield arguments: the defaults, each optional one changed, and all the tensors given."""
    arguments = overload._schema.arguments
    required = {a.name: options(a) for a in arguments if not a.has_default_value()}
    defaults = {a.name: a.default_value for a in arguments if a.has_default_value()}
    defaults = {k: tuple(v) if isinstance(v, list) else v for k, v in defaults.items()}
    optional = [a for a in arguments if a.name in defaults]
    changes = [{}, {a.name: Ref for a in optional if options(a) == (Ref,)}]
    changes += [{a.name: each} for a in optional for each in options(a)]
    formals = internals.formals(overload)
    enums = {f.name for f in formals if f.type_name in ("MemoryFormat", "ScalarType")}
    for chosen in itertools.islice(itertools.product(*required.values()), 2):
        for change in changes:
            given = defaults | dict(zip(required, chosen, strict=True)) | change
            yield {a.name: given[a.name] for a in arguments if a.name not in enums}


def source_of(overload, arguments, layout):
    """Return the source, the op's arguments, and the tensors by their variables."""
    tensors = {}

    def numbered(item):
        if item is Ref:
            tensors[f"t{len(tensors)}"] = tensor(layout[len(tensors) % 8], len(tensors))
            return Ref(len(tensors) - 1)
        return tuple(map(numbered, item)) if isinstance(item, tuple) else item

    def render(item):
        if isinstance(item, tuple):
            return Code(f"({''.join(f'{render(each)}, ' for each in item)})")
        if isinstance(item, TorchName):
            return Code(f"torch.{item.name}")
        return Code(f"t{item.value}" if isinstance(item, Ref) else f"({item!r})")

    op = Op(str(overload), {name: numbered(item) for name, item in arguments.items()}, (), 0)
    source = spell(op, render, lambda v: Value("", "", tuple(tensors[f"t{v}"].shape)))
    keywords = ", ".join(f"{name!r}: {render(item)}" for name, item in op.arguments.items())
    original = f"getattr(torch.ops.{overload.overloadpacket}, {overload._overloadname!r})"
    return source.text, f"{original}(**{{{keywords}}})", tensors


def run(source, tensors):
    torch.default_generator.manual_seed(0)
    scope = {name: each.clone() for name, each in tensors.items()}
    result = eval(source, {"torch": torch, "F": F, "inf": math.inf, **scope})
    return list(result) if isinstance(result, tuple) else result


def public_overloads():
    names = sorted({*dir(torch), *dir(F), *dir(torch.Tensor), *dir(torch._C._nn)})
    for name in (name for name in names if not name.startswith(LEFT_OUT)):
        packet = getattr(torch.ops.aten, name, None)
        overloads = packet.overloads() if callable(packet) else ()
        for overload in (getattr(packet, each) for each in overloads):
            schema = overload._schema
            is_real = torch._C._dispatch_has_kernel(overload.name())  # and not only TorchScript's
            returns_tensors = all("Tensor" in str(each.type) for each in schema.returns)
            if is_real and returns_tensors and not any(a.is_out for a in schema.arguments):
                yield overload


def test_source_means_what_the_op_means():
    compared, wrong = set(), {}
    warnings.simplefilter("ignore")
    for overload in public_overloads():
        for arguments in calls(overload):
            for layout in LAYOUTS:
                try:
                    source, original, tensors = source_of(overload, arguments, layout)
                    if source.startswith("torch.ops."):
                        break
                    expected = run(original, tensors)
                except (RuntimeError, IndexError, ValueError, TypeError):
                    continue  # the op does not take these
                compared.add(overload.__name__.partition(".")[0])
                try:
                    torch.testing.assert_close(run(source, tensors), expected, equal_nan=True)
                except Exception as error:
                    wrong.setdefault(str(overload), f"{source}: {str(error)[:80]!r}")
                break
    assert not wrong, "\n".join(map(str, wrong.items()))
    assert len(compared) > 400
    assert {"triplet_margin_loss", "cosine_embedding_loss", "hinge_embedding_loss"} < compared
    assert {"margin_ranking_loss", "poisson_nll_loss", "kl_div", "cross_entropy_loss"} < compared
