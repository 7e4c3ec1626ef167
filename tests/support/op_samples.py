"""A few hundred of torch's ops, each with arguments that it takes.

A tensor that is not named here has the shape [4, 4, 4], and a `dim` is 1. A test then puts the
batch on each axis of each.
"""

from typing import NamedTuple


class Sample(NamedTuple):
    """Stands for a tensor."""

    shape: tuple[int, ...] = (4, 4, 4)
    dtype: str = "float32"


CUBE, MATRIX, VECTOR = Sample(), Sample((4, 4)), Sample((4,))
IMAGES, VOLUMES = Sample((4,) * 4), Sample((4,) * 5)
WHOLE, MASK = Sample(dtype="int64"), Sample(dtype="bool")
INDICES, PLACES = Sample((4,), "int64"), Sample((4, 4), "int64")


def each(names, **arguments):
    return [(name if "." in name else f"{name}.default", arguments) for name in names.split()]


OPS = [
    *each(
        "abs acos asin asinh atan atanh ceil cos cosh deg2rad digamma erf erfc erfinv exp exp2 "
        "expm1 floor frac i0 isnan isinf isfinite lgamma log log10 log1p log2 logit logical_not "
        "nan_to_num neg rad2deg reciprocal round rsqrt sgn sigmoid sign signbit sin sinc sinh sqrt "
        "square tan tanh trunc relu relu6 gelu silu mish elu selu celu leaky_relu softplus "
        "hardtanh hardswish hardsigmoid hardshrink softshrink log_sigmoid clone contiguous detach "
        "alias zeros_like ones_like rand_like randn_like bernoulli poisson frexp.Tensor relu_ exp_ "
        "special_ndtr special_erfcx zero_ uniform_ normal_"
    ),
    *each(
        "add.Tensor sub.Tensor mul.Tensor div.Tensor pow.Tensor_Tensor atan2 maximum minimum fmax "
        "hypot logaddexp remainder.Tensor fmod.Tensor floor_divide xlogy.Tensor copysign.Tensor "
        "eq.Tensor ne.Tensor lt.Tensor ge.Tensor logical_and rsub.Tensor max.other add_.Tensor "
        "copy_ type_as expand_as isclose complex polar multiply.Tensor"
    ),
    *each("add.Tensor mul.Tensor", other=MATRIX),
    *each("addcmul lerp.Tensor"),
    *each("__and__.Tensor __or__.Tensor bitwise_xor.Tensor __iand__.Tensor", self=MASK, other=MASK),
    *each("where.self", condition=MASK),
    *each("masked_fill.Scalar", mask=MASK, value=0.5),
    *each("masked_scatter", mask=MASK),
    *each("clamp", min=0.3),
    *each("fill_.Scalar", value=0.5),
    *each("dropout alpha_dropout feature_dropout", p=0.25, train=True),
    *each("rrelu", training=True),
    *each("multinomial", self=MATRIX, num_samples=1),
    *each("prelu", weight=VECTOR),
    # Along one axis.
    *each(
        "softmax.int log_softmax.int cumsum cumprod cummax cummin logcumsumexp sort argsort glu "
        "argmax argmin max.dim min.dim median.dim nanmedian.dim mode prod.dim_int all.dim any.dim "
        "diff unbind.int unsqueeze trapezoid.dx cumulative_trapezoid.dx fft_fft fft_rfft "
        "cosine_similarity"
    ),
    *each(
        "std.correction sum.dim_IntList nansum mean.dim nanmean amax amin logsumexp var.correction",
        dim=(1,),
    ),
    *each("std_mean.correction var_mean.correction linalg_vector_norm fft_fftshift", dim=(-2,)),
    *each("count_nonzero.dim_IntList", dim=(1,)),
    *each("norm.ScalarOpt_dim", p=2, dim=(1,)),
    *each("aminmax"),
    *each("topk kthvalue", k=2),
    *each("quantile.scalar", q=0.3),
    *each("renorm", p=2, maxnorm=0.1),
    *each("select.int", index=0),
    *each("flip", dims=(1,)),
    *each("roll", shifts=(1,), dims=(1,)),
    *each("roll", shifts=(1,)),
    *each("flipud fliplr rot90 fft_fft2 diagonal diag_embed tril triu"),
    *each("triu", diagonal=-8),
    *each("t numpy_T diag", self=MATRIX),
    *each("diag vander", self=VECTOR, x=VECTOR),
    # Moving elements.
    *each("mT ravel flatten.using_ints atleast_3d"),
    *each("flatten.using_ints", start_dim=1),
    *each("flatten.using_ints", end_dim=1),
    *each("unflatten.int", sizes=(2, -1)),
    *each("unflatten.int", sizes=(-1, 2)),
    *[("reshape.default", {"shape": s}) for s in ((-1, 4), (4, -1), (2, -1, 2), (-1, 16))],
    *each("view", size=(4, 4, -1)),
    *each("transpose.int swapdims", dim0=0, dim1=2),
    *each("swapaxes", axis0=0, axis1=1),
    *each("permute", dims=(1, 2, 0)),
    *each("movedim.int moveaxis.int", source=0, destination=2),
    *each("expand", size=(3, -1, -1, -1)),
    *each("repeat", repeats=(2, 1, 3, 1)),
    *each("tile", dims=(2, 1)),
    *each("repeat_interleave.self_int", repeats=2),
    *each("repeat_interleave.self_int", repeats=2, dim=None),
    *each("cat concat broadcast_tensors stack hstack vstack dstack", tensors=(CUBE, CUBE)),
    *each("chunk", chunks=2),
    *each("split_with_sizes", split_sizes=(1, 3)),
    *each("tensor_split.sections", sections=2),
    *each("slice.Tensor", start=1),
    *each("slice.Tensor", start=1, step=2),
    *each("slice.Tensor", end=-1),
    *each("narrow", start=0, length=1),
    *each("unfold", dimension=1, size=1, step=1),
    *each("unfold", dimension=1, size=2, step=2),
    *each("pad constant_pad_nd", pad=(0, 0, 1, -1)),
    *each("pad", pad=(1, 1), mode="replicate"),
    *each("select_scatter", src=MATRIX, index=0),
    *each("slice_scatter"),
    *each("pixel_shuffle", self=IMAGES, upscale_factor=2),
    *each("pixel_unshuffle", self=IMAGES, downscale_factor=2),
    *each("channel_shuffle", groups=2),
    # Indices.
    *each("gather", index=WHOLE),
    *each("take_along_dim", indices=WHOLE),
    *each("scatter.src scatter_add", index=WHOLE),
    *each("scatter.value", index=WHOLE, value=0.5),
    *each("scatter_reduce.two", index=WHOLE, reduce="amax"),
    *each("index_select index_add take", index=INDICES),
    *each("index_fill.int_Scalar", index=INDICES, value=0.5),
    *each("index.Tensor", indices=(INDICES,)),
    *each("index.Tensor", indices=(None, INDICES)),
    *each("index.Tensor", indices=(INDICES, None, INDICES)),
    *each("index_put", indices=(None, INDICES), accumulate=True),
    *each("index_put", indices=(INDICES,), values=MATRIX, accumulate=True),
    *each("embedding", weight=MATRIX, indices=PLACES),
    *each("embedding", weight=MATRIX, indices=PLACES, scale_grad_by_freq=True),
    *each("one_hot", self=PLACES, num_classes=4),
    *each("isin.Tensor_Tensor", elements=PLACES, test_elements=INDICES),
    *each("bucketize.Tensor", boundaries=VECTOR),
    *each("searchsorted.Tensor", sorted_sequence=MATRIX, self=MATRIX),
    # Products and distances.
    *each("matmul bmm baddbmm linalg_vecdot cdist pairwise_distance linalg_solve inner"),
    *each("matmul", other=MATRIX),
    *each("matmul", other=VECTOR),
    *each("mm addmm kron", self=MATRIX, mat1=MATRIX, mat2=MATRIX, other=MATRIX),
    *each("mv", self=MATRIX, vec=VECTOR),
    *each("outer", self=VECTOR, vec2=VECTOR),
    *each("linear", weight=MATRIX, bias=VECTOR),
    *each("tensordot", dims_self=(2,), dims_other=(0,), other=MATRIX),
    *[
        ("einsum.default", {"equation": equation, "tensors": (CUBE, CUBE)})
        for equation in ("bij,bjk->bik", "bij,cjk->bik", "...ij,...kj", "bij,bkl->ijl")
    ],
    *each("linalg_inv linalg_det linalg_matrix_exp linalg_svdvals"),
    *each("pdist cov corrcoef", self=MATRIX),
    *each("scaled_dot_product_attention"),
    *each("scaled_dot_product_attention", is_causal=True),
    # Layers.
    *each("conv1d conv_transpose1d", weight=Sample((4, 4, 1))),
    *each("conv1d", weight=Sample((4, 4, 3)), padding=(1,)),
    *each(
        "conv2d conv_transpose2d.input", input=IMAGES, weight=Sample((4, 4, 3, 3)), padding=(1, 1)
    ),
    *each("conv2d", weight=Sample((4, 4, 3, 3)), padding=(1, 1)),
    *each("conv3d", input=IMAGES, weight=Sample((4, 4, 3, 3, 3)), padding=(1, 1, 1)),
    *[
        case
        for axes, sample, smooth in (
            (1, CUBE, "linear"),
            (2, IMAGES, "bilinear"),
            (3, VOLUMES, "trilinear"),
        )
        for case in (
            *each(
                f"max_pool{axes}d avg_pool{axes}d max_pool{axes}d_with_indices",
                self=sample,
                kernel_size=(3,) * axes,
                stride=(1,) * axes,
                padding=(1,) * axes,
            ),
            *each(
                f"adaptive_avg_pool{axes}d adaptive_max_pool{axes}d",
                self=sample,
                output_size=(2,) * axes,
            ),
            *each(
                f"upsample_nearest{axes}d.vec upsample_{smooth}{axes}d.vec",
                input=sample,
                align_corners=False,
                scale_factors=(2.0,) * axes,
            ),
        )
    ],
    *each(
        "im2col", self=IMAGES, kernel_size=(2, 2), dilation=(1, 1), padding=(0, 0), stride=(1, 1)
    ),
    *each(
        "grid_sampler",
        input=IMAGES,
        grid=Sample((4, 4, 4, 2)),
        interpolation_mode=0,
        padding_mode=0,
        align_corners=False,
    ),
    *each("layer_norm rms_norm", normalized_shape=(4,)),
    *each("group_norm", num_groups=2),
    *each("instance_norm", use_input_stats=True, momentum=0.1, eps=0.1, cudnn_enabled=False),
    *each("batch_norm", training=True, momentum=0.1, eps=0.1, cudnn_enabled=False),
    *each("gru_cell", input=MATRIX, hx=MATRIX, w_ih=Sample((12, 4)), w_hh=Sample((12, 4))),
    *each(
        "gru.input",
        hx=Sample((1, 4, 4)),
        params=(Sample((12, 4)),) * 2,
        has_biases=False,
        num_layers=1,
        dropout=0.0,
        train=False,
        bidirectional=False,
        batch_first=True,
    ),
    # Losses, before they are reduced.
    *each("mse_loss l1_loss smooth_l1_loss huber_loss kl_div binary_cross_entropy", reduction=0),
    *each("binary_cross_entropy_with_logits", reduction=0),
    *each("soft_margin_loss", target=WHOLE, reduction=0),
    *each("cross_entropy_loss nll_loss_nd", target=PLACES, reduction=0),
    *each("cross_entropy_loss", reduction=0),
    *each("hinge_embedding_loss", reduction=0),
    *each("multi_margin_loss nll_loss", self=MATRIX, target=INDICES, reduction=0),
    *each("triplet_margin_loss", reduction=0),
]
