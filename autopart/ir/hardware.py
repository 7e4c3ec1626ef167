"""Links, data sheets of common GPUs, and the time that some work is estimated to take on one."""

from typing import Literal, NamedTuple

from autopart.errors import AutopartError, suggestion
from autopart.ir.files import Record, require

# The share of a data sheet's peak that kernels are assumed to reach, and the cost of starting one.
FLOAT32_EFFICIENCY, ATTENTION_EFFICIENCY, MEMORY_EFFICIENCY = 0.8, 0.6, 0.8
KERNEL_SECONDS = 5e-6
_NOT_HIDDEN = 0.5  # the share of a product's memory traffic that computing does not overlap

# What the host is assumed to take in each pass: to queue a kernel, with the views around it; on top
# of that for a layer whose weight gradient can be deferred; and to enter a compiled graph.
HOST_KERNEL_SECONDS, HOST_LAYER_SECONDS, HOST_GRAPH_SECONDS = 10e-6, 15e-6, 100e-6


class Link(Record, frozen=True):
    bandwidth: float  # bytes per second, in each direction
    latency: float
    sum_bandwidth: float | None = None  # in an all-reduce, if that is not the same
    load: float = 0.0  # the share of a transfer's time for which it takes each end from its work
    source: Literal["given", "measured", "assumed"] = "given"

    def __post_init__(self) -> None:
        rates = self.bandwidth, self.bandwidth if self.sum_bandwidth is None else self.sum_bandwidth
        is_valid = min(rates) >= 1 and 0 <= self.latency < 1e6 and 0 <= self.load <= 1
        require(is_valid, "a link's speed is out of range")


class Work(Record, frozen=True, array_like=True):
    flops: int = 0
    bytes: int = 0  # read and written
    kernels: int = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(
            self.flops + other.flops, self.bytes + other.bytes, self.kernels + other.kernels
        )


class DataSheet(NamedTuple):
    reported_gib: float  # the capacity that CUDA reports
    memory_gb_per_s: int
    float32_tflops: float
    tf32_tflops: float  # 0 before Ampere
    float16_tflops: float  # dense, accumulating in float32
    reached_tflops: float  # by the best 16-bit product that was published, but not over the peak

    @property
    def memory(self) -> int:
        return int(self.reported_gib * 2**10) * 2**20

    @property
    def has_bfloat16(self) -> bool:
        return self.tf32_tflops > 0  # they came together

    def has_fused_attention(self, precision: str) -> bool:
        return precision != "float64" and (precision != "bfloat16" or self.has_bfloat16)

    def seconds(self, work: Work, precision: str, is_attention: bool = False) -> float:
        """`precision` is the dtype that the op computes in, or "tf32"."""
        peak = 0.0  # of the tensor cores
        if precision == "float16" or (precision == "bfloat16" and self.has_bfloat16):
            peak = self.float16_tflops
        elif precision == "tf32":
            peak = self.tf32_tflops
        share = ATTENTION_EFFICIENCY if is_attention else self.reached_tflops / self.float16_tflops
        tflops = peak * share if peak else self.float32_tflops * FLOAT32_EFFICIENCY
        computing = work.flops / (tflops * 1e12)
        moving = work.bytes / (self.memory_gb_per_s * 1e9 * MEMORY_EFFICIENCY)
        # Tensor cores idle while the first tiles load and the last are stored. The larger a
        # product, the more it computes for each byte, and the nearer it comes to the best rate.
        waiting = _NOT_HIDDEN * min(computing, moving) if peak and not is_attention else 0.0
        return work.kernels * KERNEL_SECONDS + max(computing, moving) + waiting


DATA_SHEETS = {
    "rtx-2080-ti": DataSheet(10.57, 616, 13.4, 0, 53.8, 43.0),  # 80% is assumed
    "rtx-3090": DataSheet(23.68, 936, 35.6, 35.6, 71.0, 71.0),
    "rtx-4090": DataSheet(23.51, 1008, 82.6, 82.6, 165.2, 165.2),
    "t4": DataSheet(14.56, 320, 8.1, 0, 65.0, 42.7),
    "v100": DataSheet(15.78, 900, 15.7, 0, 125.0, 96.1),
    "a100-40gb": DataSheet(39.39, 1555, 19.5, 156.0, 312.0, 247.6),
    "a100-80gb": DataSheet(79.15, 2039, 19.5, 156.0, 312.0, 271.2),
    "h100": DataSheet(79.11, 3350, 67.0, 494.5, 989.0, 794.5),
}


def hardware_named(text: str) -> str:
    """Return the key in `DATA_SHEETS` for a name as someone typed it."""
    squeezed = "".join(filter(str.isalnum, text.lower()))
    for name in DATA_SHEETS:
        if squeezed == name.replace("-", ""):
            return name
    raise AutopartError(
        f"There is no data sheet for {text!r}.{suggestion(text, DATA_SHEETS)} "
        f"Known: {', '.join(DATA_SHEETS)}."
    )
