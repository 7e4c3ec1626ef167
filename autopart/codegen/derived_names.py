"""Words for what an op makes of its operand, such as `scaled_scores` or `labels_mask`."""

import re

from autopart.ir import graph as ir
from autopart.ir.graph import Graph, Op, Ref

# Their result is their operand in another form, so either can go by the other's name.
_RESTATING = {
    "reshaped_{}": "view reshape _unsafe_view unflatten view_as reshape_as squeeze",
    "flat_{}": "flatten",
    "transposed_{}": "transpose permute t numpy_T mT movedim swapaxes",
    "expanded_{}": "unsqueeze expand expand_as broadcast_to broadcast_tensors",
    "contiguous_{}": "contiguous",
    "copied_{}": "clone alias",
    "detached_{}": "detach",
    "converted_{}": "to type_as _to_copy",
    "total_{}": ir.TOTAL,
    "chosen_{}": ir.EITHER,
}
_CHANGING = {
    "scaled_{}": "mul div true_divide truediv floor_divide",
    "shifted_{}": "roll",
    "combined_{}": "add",
    "summed_{}": "sum",
    "{}_difference": "sub rsub diff",
    "negated_{}": "neg",
    "absolute_{}": "abs",
    "raised_{}": "pow",
    "squared_{}": "square",
    "inverse_{}": "rsqrt reciprocal",
    "clamped_{}": "clamp clamp_min clamp_max",
    "cumulative_{}": "cumsum cumprod",
    "mean_{}": "mean",
    "largest_{}": "max amax maximum topk",
    "smallest_{}": "min amin minimum",
    "sorted_{}": "sort",
    "normed_{}": "layer_norm rms_norm group_norm batch_norm instance_norm",
    "activated_{}": "relu gelu silu mish elu leaky_relu hardtanh hardswish tanh sigmoid glu",
    "{}_probs": "softmax",
    "{}_log_probs": "log_softmax",
    "dropped_{}": "dropout",
    "masked_{}": "where masked_fill tril triu",
    "padded_{}": "pad constant_pad_nd",
    "sliced_{}": "slice narrow",
    "selected_{}": "select index gather index_select",
    "{}_part": "split chunk unbind split_with_sizes tensor_split",
    "joined_{}": "cat concat stack",
    "repeated_{}": "repeat repeat_interleave tile",
    "flipped_{}": "flip",
    "updated_{}": "copy fill index_put index_copy index_add scatter scatter_add",
    "projected_{}": "linear addmm",
    "convolved_{}": "conv1d conv2d conv3d convolution",
    "{}_product": "matmul mm bmm baddbmm einsum outer",
    "{}_embeddings": "embedding",
    "{}_mask": "eq ne lt le gt ge and or bitwise_and bitwise_or bitwise_not logical_not isnan",
    "attn_output": "scaled_dot_product_attention grouped_attention",
    "positions": "arange",
    "noise": "rand randn rand_like randn_like bernoulli uniform normal",
    "filler": "zeros ones full empty zeros_like ones_like full_like empty_like new_zeros new_ones",
}
_TEMPLATES = {
    name: template for template, names in (_RESTATING | _CHANGING).items() for name in names.split()
}
_PREFIXES = {template[:-3] for template in _TEMPLATES.values() if template.endswith("_{}")}
_PREFIXES |= {"pooled", "offset", "gated"}
_SUFFIXES = {template[3:] for template in _TEMPLATES.values() if template.startswith("{}_")}


def restates(op: Op) -> bool:
    """Say whether an op's result is its first operand, in another form or updated in place."""
    if op.target == ir.SELECT or (op.writes and op.name.endswith("_")):
        return True
    return len(op.outputs) == 1 and _TEMPLATES.get(op.name) in _RESTATING


def subject(graph: Graph, op: Op) -> int | None:
    """Return the operand that a result is named after: the first that is like it."""
    result = graph.values[op.outputs[0]]

    def unlikeness(value: int) -> tuple[bool, ...]:
        operand = graph.values[value]
        is_other_kind = ("float" in operand.dtype) != ("float" in result.dtype)
        return value in graph.interface.state, is_other_kind, operand.shape is None

    return min(op.operands(), key=unlikeness, default=None)


def template(graph: Graph, op: Op, value: int, makers: list[Op]) -> str:
    """Return a result's name, with `{}` for its subject's. `makers` made the op's operands."""
    name, result = op.name.strip("_"), graph.values[value]
    found, operand = _TEMPLATES.get(name, ""), subject(graph, op)
    has_one_tensor = sum(isinstance(each, Ref) for each in op.arguments.values()) == 1
    if op.target == ir.SELECT:
        return "chosen_{}"
    if found == "reshaped_{}" and operand is not None:
        is_flatter = len(result.shape or ()) < len(graph.values[operand].shape or ())
        return "flat_{}" if is_flatter else found
    if name == "pow" and op.arguments.get("exponent") == 2:
        return "squared_{}"
    if name in ("add", "sub") and has_one_tensor:
        return "offset_{}"
    if (
        name == "mul"
        and not has_one_tensor
        and any(_TEMPLATES.get(m.name) == "activated_{}" for m in makers)
    ):
        return "gated_{}"
    if name == "sum" and "int" in result.dtype:
        return "{}_count"
    if name.startswith("arg") or (
        name in ("sort", "topk", "max", "min") and value != op.outputs[0]
    ):
        return "{}_indices"
    if "loss" in name or "entropy" in name:
        return "{}_loss"
    if "pool" in name:
        return "pooled_{}"
    if op.opaque or "grouped_mm" in name:
        return "transformed_{}"
    return found or f"{{}}_{name}"


def filled(template: str, subject_name: str) -> str:
    """Put a name in a template, without the words that an earlier template has added to it."""
    first, _, rest = subject_name.partition("_")
    stem = rest if rest and first in _PREFIXES else subject_name
    rest, _, last = stem.rpartition("_")
    if rest and template.startswith("{}") and (last in _SUFFIXES or last == "output"):
        stem = rest
    return template.replace("{}", stem.rstrip("_"))


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[A-Za-z0-9])(?=[A-Z][a-z])", "_", name).lower()
