"""How long a GPU takes for a product, a fused attention or a pass over memory, by its shape.

docs/estimates.md says where each constant comes from.
"""

import functools
import math
from typing import Literal, NamedTuple

from autopart.ir.files import Record
from autopart.ir.hardware import DataSheet
from autopart.ir.units import rounded_up

_NARROW = ("float16", "bfloat16")


class Product(Record, frozen=True, array_like=True):
    """One kernel that multiplies `batch` pairs of matrices, [rows, inner] by [inner, columns]."""

    phase: int  # forward, input gradient or weight gradient
    batch: int
    rows: int
    columns: int
    inner: int
    bytes: int  # read and written
    alignment: int = 16  # in bytes, of the matrices' rows. More than 16 gains nothing.

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.rows * self.columns * self.inner


class Attention(Record, frozen=True, array_like=True):
    heads: int  # over all rows of the batch
    queries: int
    keys: int
    width: int  # of a head
    mask: Literal["", "causal", "given", "trained"] = ""
    has_dropout: bool = False


# The tiles into which cuBLAS divides a result, each with its share of the best rate. A small one
# loads more for each FLOP, which holds up tensor cores sooner than the slower float32 units.
_TENSOR_TILES = {(256, 128): 1.0, (128, 128): 0.94, (128, 64): 0.8, (64, 64): 0.6, (64, 32): 0.4}
_FLOAT32_TILES = {(128, 128): 1.0, (128, 64): 0.98, (64, 64): 0.9, (64, 32): 0.75}
_SPLITS = (1, 2, 4, 8, 16)  # of the inner axis, where the tiles are too few to fill the GPU
_STEP = 32  # along the inner axis
_NOT_HIDDEN = 0.2  # of the shorter of computing and moving
# Rows that are not aligned rule out the wide loads, and from Hopper on the new instructions too.
_UNALIGNED = {2: 0.35, 4: 0.6, 8: 0.8}
_WITH_OLD_INSTRUCTIONS = {"hopper": 0.45, "blackwell": 0.25}


@functools.lru_cache(maxsize=2**12)
def product_seconds(sheet: DataSheet, product: Product, precision: str) -> float:
    """Return the time with the best tile. A multiprocessor computes one tile at a time, so the
    last wave of tiles takes as long as a full one, and so does a tile that is partly empty.
    """
    rate, moving = sheet.reached_flops(precision), sheet.moving_seconds(product.bytes)
    if 1 in (product.rows, product.columns):  # a vector, for which there are other kernels
        return moving
    on_tensor_cores = sheet.tensor_tflops(precision) > 0
    if on_tensor_cores and product.alignment in _UNALIGNED:
        rate *= _UNALIGNED[product.alignment] * _WITH_OLD_INSTRUCTIONS.get(sheet.architecture, 1)
    times = []
    for (long, short), share in (_TENSOR_TILES if on_tensor_cores else _FLOAT32_TILES).items():
        tiles = product.batch * min(
            math.ceil(product.rows / height) * math.ceil(product.columns / width)
            for height, width in ((long, short), (short, long))
        )
        for split in _SPLITS:
            inner = rounded_up(product.inner / split, _STEP)
            occupied = rounded_up(tiles * split, sheet.multiprocessors or 1)
            computing = occupied * 2 * long * short * inner / (rate * share)
            partial_sums = 8 * split * tiles * long * short if split > 1 else 0
            times.append(_overlapped(computing, moving) + sheet.moving_seconds(partial_sums))
    return min(times)


class _Kernel(NamedTuple):
    """Pairs are for forward and backward."""

    shares: tuple[float, float]  # of the peak, for long sequences
    startup: tuple[int, int]  # for each block of queries, as a number of keys
    with_dropout: tuple[float, float] = (1.3, 1.15)  # times as long


_BLOCK = 128  # of queries or keys
_FLASH = _Kernel((0.7, 0.63), (100, 250))
_MEMORY_EFFICIENT = _Kernel((0.42, 0.26), (100, 150))
_IN_FLOAT32 = _Kernel((0.6, 0.4), (50, 100), (1.1, 1.1))
_CUDNN = _Kernel((0.66, 0.55), (150, 400))
# Flash and memory-efficient attention were written for Ampere. This is their rate on the others.
_PORTED = {"hopper": 0.5, "blackwell": 0.25, "cdna": 0.4, "volta": 0.8, "turing": 0.8}


def attention_seconds(
    sheet: DataSheet, attention: Attention, precision: str, phase: int, moved: int
) -> float:
    """Return the time of the kernel that `scaled_dot_product_attention` takes on that GPU."""
    kernel, peak = _attention_kernel(sheet, attention, precision)
    keys: float = rounded_up(attention.keys, _BLOCK // 2)
    if attention.mask == "causal":  # the blocks on the diagonal are computed whole
        keys = min(keys, (keys + _BLOCK) / 2)
    queries = attention.heads * rounded_up(attention.queries, _BLOCK // 2)
    scores = queries * (keys + kernel.startup[phase])
    flops = (4, 10)[phase] * scores * rounded_up(attention.width, 32)
    computing = flops / (peak * kernel.shares[phase])
    if attention.has_dropout:
        computing *= kernel.with_dropout[phase]
    return _overlapped(computing, sheet.moving_seconds(moved))


def _attention_kernel(
    sheet: DataSheet, attention: Attention, precision: str
) -> tuple[_Kernel, float]:
    """Return the kernel, and the FLOP/s that its shares are of."""
    ported = _PORTED.get(sheet.architecture, 1.0)
    if precision not in _NARROW:  # it takes three TF32 products for one in float32, if it can
        return _IN_FLOAT32, (sheet.tf32_tflops * ported / 3 or sheet.float32_tflops) * 1e12
    peak = sheet.peak_flops(precision)
    has_cudnn = sheet.architecture in ("hopper", "blackwell")
    if has_cudnn and attention.mask != "trained" and attention.width <= 128:
        return _CUDNN, peak
    has_flash = sheet.has_bfloat16 and attention.mask in ("", "causal") and attention.width <= 256
    return _FLASH if has_flash else _MEMORY_EFFICIENT, peak * ported


_ROW_BY_ROW = (
    0.75  # of the usual bandwidth: it reads a row, waits for its total, and only then writes
)
_DRAWS = 1.4e9  # a second on each multiprocessor, where Triton runs all of Philox for each number


def elementwise_seconds(sheet: DataSheet, moved: int, normalizes: bool, draws: int) -> float:
    """Return the time of the kernels that multiply no matrices, less that of starting them."""
    multiprocessors = sheet.multiprocessors or sheet.float32_tflops * 4
    moving = sheet.moving_seconds(moved) / (_ROW_BY_ROW if normalizes else 1)
    return max(moving, draws / (_DRAWS * multiprocessors))


def _overlapped(computing: float, moving: float) -> float:
    """The cores idle while the first tiles load and the last are stored."""
    return max(computing, moving) + _NOT_HIDDEN * min(computing, moving)
