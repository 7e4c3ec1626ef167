"""Tiny models whose batches are more than tokens: vision-language, contrastive, diffusion, timm."""

import dataclasses
import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
import transformers
from torch import nn

import autopart
from autopart.ops.fixed_draws import FixedDraws
from tests.support import parity, zoo
from tests.support.ranks import on_ranks

VOCAB = 128
IMAGE, VIDEO, START = 127, 126, 125
WIDTHS = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
TEXT = WIDTHS | {"vocab_size": VOCAB, "num_hidden_layers": 3, "pad_token_id": 0}
TEXT |= {"bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_key_value_heads": 2}
VISION = WIDTHS | {"num_hidden_layers": 3, "image_size": 16, "patch_size": 8}


@dataclasses.dataclass(frozen=True)
class Entry:
    kind: str
    build: Callable[[], nn.Module]
    batch: Callable[[int, int, int], dict]  # of rows, a length or an image's side, and a seed
    loss_fn: Callable | None = None
    sizes: tuple[int, ...] = (12, 9, 16, 15)  # the example's, and three others
    in_parts: Callable | None = None  # of a length: a batch, and microbatches of the caller's own


def _draws(seed):
    return torch.Generator().manual_seed(seed)


def _text(rows, length, seed, image_tokens=None):
    """Rows differ in their padding. Each starts with one word, and then has its image tokens."""
    rng, counts = _draws(seed), torch.tensor(image_tokens or [0] * rows)[:, None]
    length += int(counts.max())
    ids, places = torch.randint(3, 120, (rows, length), generator=rng), torch.arange(length)
    ids[(places > 0) & (places <= counts)] = IMAGE
    mask = places < length - torch.randint(4, (rows, 1), generator=rng)
    labels = ids.masked_fill(~mask | (ids == IMAGE), -100)
    return {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": labels}


def with_images(rows, length, seed, images=None, token_types=False):
    """`images` is how many each row has. One image is four tokens."""
    images = images or [1] * rows
    batch = _text(rows, length, seed, [4 * count for count in images])
    batch["pixel_values"] = torch.randn(sum(images), 3, 16, 16, generator=_draws(seed))
    return batch | ({"token_type_ids": (batch["input_ids"] == IMAGE).long()} if token_types else {})


def with_tiles(rows, length, seed):
    batch = with_images(rows, length, seed)
    return batch | {"pixel_values": batch["pixel_values"][:, None]}


def with_patches(rows, length, seed):
    """Each row has an image of its own shape, and all their patches are laid end to end."""
    grids = torch.tensor([[1, 4, 4], [1, 2, 6], [1, 6, 4], [1, 2, 2], [1, 4, 8]])
    grids = grids[(torch.arange(rows) + seed) % len(grids)]
    batch = _text(rows, length, seed, (grids.prod(1) // 4).tolist())
    return batch | {
        "pixel_values": torch.randn(int(grids.prod(1).sum()), 3 * 2 * 4, generator=_draws(seed)),
        "image_grid_thw": grids,
        "mm_token_type_ids": (batch["input_ids"] == IMAGE).int(),
    }


def _in_parts(batch, items_of):
    """Cut three rows into two and one. `items_of` says where an input without rows is cut."""
    cuts = {name: items_of.get(name, 2) for name in batch}
    first = {name: tensor[: cuts[name]] for name, tensor in batch.items()}
    return batch, [first, {name: tensor[cuts[name] :] for name, tensor in batch.items()}]


def images_in_parts(length):
    batch = with_images(3, length, 4, images=[2, 1, 2])
    return _in_parts(batch, {"pixel_values": 3})


def patches_in_parts(length):
    batch = with_patches(3, length, 4)
    return _in_parts(batch, {"pixel_values": int(batch["image_grid_thw"][:2].prod(1).sum())})


def captioned(rows, length, seed):
    batch = _text(rows, length, seed)
    del batch["labels"]
    pixels = torch.randn(rows, 3, 16, 16, generator=_draws(seed))
    return batch | {"pixel_values": pixels, "return_loss": True}


def _composite(name, text, vision, head=transformers.AutoModelForImageTextToText, **settings):
    config = transformers.AutoConfig.for_model(
        name, text_config=dict(text), vision_config=dict(vision), **settings
    )
    return head.from_config(config)


def _qwen(name, **vision):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    text = DECODER | {"rope_parameters": rope, "head_dim": 8}
    vision |= {"depth": 3, "num_heads": 4, "hidden_size": 32, "patch_size": 2}
    ids = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": START}
    return _composite(name, text, vision, **ids)


def _diffusers(name, **settings):
    import diffusers

    return getattr(diffusers, name)(**settings)


def noised(rows, side, seed, latents="sample", context=False, classes=False):
    rng = _draws(seed)
    batch = {latents: torch.randn(rows, 4, side, side, generator=rng)}
    batch["timestep"] = torch.randint(1000, (rows,), generator=rng)
    if context:
        batch["encoder_hidden_states"] = torch.randn(rows, side // 2 + 1, 16, generator=rng)
    if classes:
        batch["class_labels"] = torch.randint(10, (rows,), generator=rng)
    return batch | {"noise": torch.randn(rows, 4, side, side, generator=rng)}


def pooled_and_noised(rows, side, seed):
    pooled = torch.randn(rows, 24, generator=_draws(seed))
    return noised(rows, side, seed, "hidden_states", context=True) | {"pooled_projections": pooled}


def packed_and_noised(rows, length, seed):
    draw = functools.partial(torch.randn, generator=_draws(seed))
    return {
        "hidden_states": draw(rows, length, 4),
        "encoder_hidden_states": draw(rows, length - 3, 16),
        "pooled_projections": draw(rows, 24),
        "timestep": draw(rows).sigmoid(),
        "img_ids": draw(length, 3).abs().round(),
        "txt_ids": torch.zeros(length - 3, 3),
        "noise": draw(rows, length, 4),
    }


def denoising_loss(output, batch):
    return F.mse_loss(output.sample, batch["noise"])


def _timm(name, **settings):
    import timm

    return timm.create_model(name, num_classes=10, **settings)


def pictures(rows, side, seed):
    rng = _draws(seed)
    pixels = torch.randn(rows, 3, side, side, generator=rng)
    return {"x": pixels, "labels": torch.randint(10, (rows,), generator=rng)}


def classifying_loss(output, batch):
    return F.cross_entropy(output, batch["labels"])


def _vision_language(build, batch=with_images):
    in_parts = {with_images: images_in_parts, with_patches: patches_in_parts}.get(batch)
    return Entry("image-text-to-text", build, batch, in_parts=in_parts)


def _contrastive(name):
    build = functools.partial(_composite, name, TEXT, VISION, transformers.AutoModel)
    return Entry("contrastive", build, captioned)


def _diffusion(name, batch, sizes, **settings):
    build = functools.partial(_diffusers, name, **settings)
    return Entry("diffusers", build, batch, denoising_loss, sizes)


def _classifier(name, sizes=(32, 32, 32, 32), **settings):
    build = functools.partial(_timm, name, **settings)
    return Entry("timm", build, pictures, classifying_loss, sizes)


_SIGLIP = VISION | {"model_type": "siglip_vision_model", "vision_use_head": False}
_TRANSFORMER = {"num_attention_heads": 2, "attention_head_dim": 8, "in_channels": 4}
_TWO_STREAMS = _TRANSFORMER | {"joint_attention_dim": 16, "pooled_projection_dim": 24}
_ANY_SIDE = (64, 96, 128, 64)
ENTRIES = {
    "llava": _vision_language(
        lambda: _composite(
            "llava", DECODER, VISION | {"model_type": "clip_vision_model"}, image_token_id=IMAGE
        )
    ),
    "qwen2_5_vl": _vision_language(
        lambda: _qwen(
            "qwen2_5_vl",
            intermediate_size=64,
            out_hidden_size=32,
            window_size=8,
            fullatt_block_indexes=[1],
        ),
        with_patches,
    ),
    "qwen2_vl": _vision_language(lambda: _qwen("qwen2_vl", embed_dim=32), with_patches),
    "gemma3": _vision_language(
        lambda: _composite(
            "gemma3",
            DECODER | {"head_dim": 8},
            _SIGLIP,
            image_token_index=IMAGE,
            mm_tokens_per_image=4,
        ),
        functools.partial(with_images, token_types=True),
    ),
    "paligemma": _vision_language(
        lambda: _composite(
            "paligemma",
            DECODER | {"head_dim": 8},
            _SIGLIP | {"projection_dim": 32},
            image_token_index=IMAGE,
            projection_dim=32,
        ),
        functools.partial(with_images, token_types=True),
    ),
    "idefics3": _vision_language(
        lambda: _composite(
            "idefics3", DECODER, VISION | {"patch_size": 4}, image_token_id=IMAGE, pad_token_id=0
        ),
        with_tiles,
    ),
    "clip": _contrastive("clip"),
    "siglip": _contrastive("siglip"),
    "UNet2DConditionModel": _diffusion(
        "UNet2DConditionModel",
        functools.partial(noised, context=True),
        (8, 12, 16, 6),
        block_out_channels=(8, 16),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=16,
        attention_head_dim=2,
        norm_num_groups=4,
    ),
    "DiTTransformer2DModel": _diffusion(
        "DiTTransformer2DModel",
        functools.partial(noised, latents="hidden_states", classes=True),
        (8, 8, 8, 8),  # it takes the root of its number of tokens, which fixes that
        **_TRANSFORMER,
        num_layers=4,
        sample_size=8,
        num_embeds_ada_norm=10,
    ),
    "SD3Transformer2DModel": _diffusion(
        "SD3Transformer2DModel",
        pooled_and_noised,
        (8, 12, 16, 6),
        **_TWO_STREAMS,
        num_layers=4,
        sample_size=8,
        out_channels=4,
        caption_projection_dim=16,
        pos_embed_max_size=12,
    ),
    "FluxTransformer2DModel": _diffusion(
        "FluxTransformer2DModel",
        packed_and_noised,
        (12, 9, 16, 15),
        **_TWO_STREAMS,
        num_layers=2,
        num_single_layers=2,
        axes_dims_rope=(2, 2, 4),
    ),
    "vit_tiny_patch16_224": _classifier(
        "vit_tiny_patch16_224", img_size=32, embed_dim=24, depth=4, drop_path_rate=0.2
    ),
    "convnext_atto": _classifier(
        "convnext_atto", _ANY_SIDE, dims=(8, 8, 16, 16), depths=(1, 1, 2, 1)
    ),
    "resnet10t": _classifier("resnet10t", _ANY_SIDE, channels=(8, 8, 16, 16)),
    "test_efficientnet": _classifier("test_efficientnet", _ANY_SIDE),
    "swin_tiny_patch4_window7_224": _classifier(
        "swin_tiny_patch4_window7_224",
        img_size=32,
        window_size=2,
        embed_dim=8,
        depths=(2, 2),
        num_heads=(2, 2),
    ),
    "eva02_tiny_patch14_224": _classifier(
        "eva02_tiny_patch14_224", (28,) * 4, img_size=28, embed_dim=24, depth=4
    ),
    "test_nfnet": _classifier("test_nfnet", _ANY_SIDE),
}


def build(name):
    torch.manual_seed(0)
    return ENTRIES[name].build()


def assert_matches(name, folder):
    """Split a model over three devices, and compare it in both modes at sizes not captured."""
    entry, model = ENTRIES[name], build(name)
    example, *sizes = entry.sizes
    coupled = "exact" if entry.kind == "contrastive" else "accumulate"
    options = {"loss_fn": entry.loss_fn, "coupled": coupled, "microbatches": 2}
    plan = parity.split(model, entry.batch(2, example, 0), folder, 3, **options)
    zoo.assert_layers_are_spread(folder)
    for rows, size in ((3, sizes[0]), (1, sizes[1])):
        _assert_loaded_matches(folder, model, entry.batch(rows, size, 1), entry.loss_fn)
    batch = entry.batch(4, sizes[2], 3)
    if entry.in_parts:
        _assert_parts_match(folder, model, *entry.in_parts(sizes[2]))
    if any("running_mean" in name for name, _ in model.named_buffers()):
        # With BatchNorm a step is gradient accumulation, which one microbatch makes the same thing.
        parity.assert_pipeline_matches(folder, model, batch, entry.loss_fn, modes=(False,))
        _assert_parts_match(folder, model, batch, [batch], entry.loss_fn)
    else:
        parity.assert_pipeline_matches(folder, model, batch, entry.loss_fn)
    parity.assert_tidy(folder)
    return plan


def _assert_loaded_matches(folder, model, batch, loss_fn):
    for training in (False, True):
        output, _, expected = parity.reference(model, batch, training, loss_fn)
        module = autopart.load(folder, model.state_dict()).train(training)
        with FixedDraws():
            found = module(**batch)
            (loss_fn(found, batch) if loss_fn else found.loss).backward()
        parity.assert_same_outputs(found, output)
        parity.close(parity.gradients(module), expected)


def _assert_parts_match(folder, model, whole, parts, loss_fn=None):
    def work(pipe):
        with FixedDraws():
            return pipe.train().step(microbatches=parts), parity.gradients(pipe)

    ranks = on_ranks(folder, model.state_dict(), work)
    _, loss, expected = parity.reference(model, whole, True, loss_fn)
    parity.close([found for found, _ in ranks], [loss] * len(ranks))
    parity.assert_ranks_hold([found for _, found in ranks], expected)
