"""Which rule says whether an op keeps rows apart. One without a rule is tried by `trial.py`.

An op needs a rule only if it is common, costly or random, or if samples might not show how it mixes
rows. `tests/capture/passes/test_row_rules.py` holds each rule to what the op does.
"""

import torch

from autopart.capture.passes.rows import along_axes, indexing, rearranging
from autopart.capture.passes.rows.layouts import Layout, RowOp, Rule, plain_name
from autopart.capture.passes.rows.size_algebra import product
from autopart.ir.graph import EITHER, Op
from autopart.ir.sizes import BATCH, UNKNOWN
from autopart.ops import operators

# These give each element of one tensor another place, and leave its rows' axis whole.
MOVES = {
    *("transpose", "permute", "t", "numpy_T", "mT", "movedim", "moveaxis", "swapaxes", "swapdims"),
    *("unsqueeze", "squeeze"),
}
RESHAPES = {"view", "reshape", "flatten", "unflatten", "_unsafe_view", "ravel"}
COPIES = {"to", "_to_copy", "clone", "contiguous", "detach", "alias", "lift_fresh_copy"}
FILLS = {"zeros", "ones", "empty", "full", "new_zeros", "new_ones", "new_empty", "new_full"}
EXPANSIONS = {"expand", "broadcast_to"}
TILINGS = {"repeat", "tile"}
TAKING_ROW_NUMBERS = {"index", "index_put", "embedding_bag"}
WITH_BOOKKEEPING = {"embedding_bag"}  # all results but the first number places, for backward
_ELEMENTWISE_LOSSES = {
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "soft_margin_loss"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits", "poisson_nll_loss"),
    *("margin_ranking_loss", "hinge_embedding_loss"),
}
_CLASSIFYING_LOSSES = {"cross_entropy_loss", "nll_loss_nd", "nll_loss", "nll_loss2d"}
# Beside those that torch tags as pointwise.
_ELEMENTWISE = {
    *COPIES,
    *_ELEMENTWISE_LOSSES,
    *("copy", "fill", "zero", "type_as", "broadcast_tensors", "expand_as", "masked_fill"),
    *("zeros_like", "ones_like", "empty_like", "full_like", "rand_like", "randn_like"),
    *("randint_like", "dropout", "native_dropout", "alpha_dropout", "rrelu", "bernoulli"),
    *("uniform", "normal", "exponential", "random", "poisson", "log_normal", "cauchy", "geometric"),
    *("binomial", "_standard_gamma", "rrelu_with_noise", "isclose"),
    *("__and__", "__or__", "__xor__", "floor_divide", "rsub", "multiply", "divide", "subtract"),
    *("gelu", "hardswish", "log_sigmoid", "softplus", "leaky_relu", "relu6", "polar", "complex"),
}


def _mixes(call: RowOp) -> None:
    return None


def _where(call: RowOp) -> list[Layout] | None:
    """With only a condition, it returns the numbers of places."""
    return along_axes.elementwise(call) if "other" in call.op.arguments else None


def _each(rule: Rule, names: str | set[str]) -> dict[str, Rule]:
    return dict.fromkeys(names.split() if isinstance(names, str) else names, rule)


def _spatial(*patterns: str) -> dict[str, Rule]:
    return {name.format(n): along_axes.last_axes(n) for name in patterns for n in (1, 2, 3)}


_BY_NAME: dict[str, Rule] = {
    **_each(along_axes.elementwise, _ELEMENTWISE),
    **_each(along_axes.last_axes(0), MOVES | {"one_hot", "view_as_real"}),
    **_each(along_axes.last_axes(1), "multinomial _sample_dirichlet view_as_complex"),
    **_each(along_axes.last_axes(2), "tril triu"),
    **_each(
        along_axes.named_axes("dim"),
        "softmax log_softmax _softmax _log_softmax sum nansum mean nanmean prod amax amin all any "
        "argmax argmin var std var_mean std_mean logsumexp norm linalg_vector_norm count_nonzero "
        "cumsum cumprod cummax cummin logcumsumexp sort argsort topk kthvalue median mode diff glu "
        "select unbind max min",
    ),
    **_each(along_axes.named_axes("dims"), "flip roll"),
    "unfold": along_axes.named_axes("dimension"),
    **_spatial("max_pool{}d", "max_pool{}d_with_indices", "avg_pool{}d", "adaptive_avg_pool{}d"),
    **_spatial("adaptive_max_pool{}d", "upsample_nearest{}d", "_upsample_nearest_exact{}d"),
    "upsample_linear1d": along_axes.last_axes(1),
    **_each(along_axes.last_axes(2), "upsample_bilinear2d upsample_bicubic2d"),
    "upsample_trilinear3d": along_axes.last_axes(3),
    **_each(along_axes.each_sample, "group_norm instance_norm"),
    **_each(
        along_axes.convolution,
        "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution",
    ),
    "batch_norm": along_axes.batch_norm,
    **_each(along_axes.layer_norm, "layer_norm rms_norm"),
    **_each(along_axes.padding, "pad constant_pad_nd"),
    **_each(along_axes.product_of_matrices, "matmul mm bmm mv addmm baddbmm"),
    "linear": along_axes.linear,
    "einsum": along_axes.einsum,
    "scaled_dot_product_attention": along_axes.attention,
    **_each(along_axes.recurrent, "lstm gru rnn_tanh rnn_relu"),
    **_each(along_axes.classifying, _CLASSIFYING_LOSSES),
    **_each(along_axes.channel_dropout, "feature_dropout feature_alpha_dropout"),
    "where": _where,
    "stack": along_axes.elementwise,
    **_each(rearranging.filled, FILLS | {"rand", "randn", "randint"}),
    **_each(rearranging.expanded, EXPANSIONS),
    **_each(rearranging.reshaped, RESHAPES),
    **_each(rearranging.concatenated, "cat concat concatenate"),
    **_each(rearranging.tiled, TILINGS),
    **_each(rearranging.split, "split split_with_sizes chunk tensor_split unsafe_chunk"),
    **_each(rearranging.sliced, "slice narrow"),
    "embedding": indexing.embedding,
    "embedding_bag": indexing.embedding_bag,
    "index_select": indexing.index_select,
    **_each(indexing.gathered, "gather scatter scatter_add scatter_reduce"),
    "masked_select": indexing.masked_select,
    "index": indexing.index,
    "index_put": indexing.index_put,
    # These number all elements, or depend on how they lie in memory.
    **_each(_mixes, "take put masked_scatter nonzero argwhere as_strided as_strided_scatter"),
    **_each(_mixes, "arange eye linspace logspace randperm"),
}


def rule_for(op: Op) -> Rule | None:
    if op.target == "aten.normal.float_float":
        return rearranging.filled
    if is_elementwise(op):
        return along_axes.elementwise
    if not op.target.startswith("aten.") or op.target == "aten.view.dtype":
        return None
    return _BY_NAME.get(plain_name(op.name))


def is_elementwise(op: Op) -> bool:
    if op.target == EITHER:
        return True
    if op.opaque or "." not in op.target or operators.is_python(op.target):
        return False
    if op.target.startswith("aten.") and plain_name(op.name) in _ELEMENTWISE:
        return True
    return torch.Tag.pointwise in operators.resolve(op.target).tags


def opaque(call: RowOp) -> list[Layout] | None:
    """Probing has shown that the code keeps apart rows that follow each other, in each group."""
    groups = {given.repeats for given in call.variant.inputs.values()}
    layouts = [operand.rows.layout for operand in call.operands]
    counts = {layout.repeats for layout in layouts if layout.selection is None}
    selections = {layout for layout in layouts if layout.selection is not None}
    if len(counts) > 1 or len(selections) > 1:
        return None
    repeats = next(iter(counts), max(groups))
    found = []
    for result in call.results:
        inner = call.algebra.quotient(result.size, product(repeats, BATCH))
        if result.size == UNKNOWN:
            own = Layout(1 if repeats == 1 else UNKNOWN, 1, call.op.outputs[0])
            found.append(next(iter(selections), own))
        elif inner is not None and (repeats in groups or Layout(repeats, inner) in layouts):
            found.append(Layout(repeats, inner))
        else:
            return None
    return found


def reduces_alike(call: RowOp) -> bool:
    """Say whether an op that leaves no rows pairs each row with itself, and treats all alike."""
    if any(operand.rows.is_numbers for operand in call.operands):
        return False
    if not call.operands or call.op.opaque:
        return True
    if call.shared_layout() is None:
        return False
    if "reduction" not in call.op.arguments or call.name in _ELEMENTWISE_LOSSES:
        return True
    if call.name in _CLASSIFYING_LOSSES:
        return along_axes.classifying(call) is not None
    # Any other loss takes a list of samples, unless its first operand has only one axis.
    axes = {"log_probs": 1} if call.name == "ctc_loss" else {}
    is_list = len(call.shape(next(iter(call.op.arguments)))) > 1
    return is_list and all(o.rows.axis == axes.get(o.argument, 0) for o in call.operands)
