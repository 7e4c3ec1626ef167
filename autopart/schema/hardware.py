"""Links, data sheets of common GPUs, and the time that some work is estimated to take on one."""

from typing import Literal, NamedTuple

from autopart.errors import AutopartError, suggestion
from autopart.schema.files import Record, require

# The share of a data sheet's peak that kernels are assumed to reach, and the cost of starting one.
COMPUTE_EFFICIENCY = {"float32": 0.8, "half": 0.6}
MEMORY_EFFICIENCY = 0.8
KERNEL_SECONDS = 5e-6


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
    memory_gib: int
    memory_gb_per_s: int
    float32_tflops: float  # without TF32, which torch leaves off for matrix products
    float16_tflops: float  # dense, accumulating in float32
    has_bfloat16: bool

    def seconds(self, work: Work, dtype: str) -> float:
        if dtype == "float16" or (dtype == "bfloat16" and self.has_bfloat16):
            tflops = self.float16_tflops * COMPUTE_EFFICIENCY["half"]
        else:
            tflops = self.float32_tflops * COMPUTE_EFFICIENCY["float32"]
        moving = work.bytes / (self.memory_gb_per_s * 1e9 * MEMORY_EFFICIENCY)
        return work.kernels * KERNEL_SECONDS + max(work.flops / (tflops * 1e12), moving)


DATA_SHEETS = {
    "rtx-2080-ti": DataSheet(11, 616, 13.4, 53.8, False),
    "rtx-3090": DataSheet(24, 936, 35.6, 71.0, True),
    "rtx-4090": DataSheet(24, 1008, 82.6, 165.2, True),
    "t4": DataSheet(15, 320, 8.1, 65.0, False),
    "v100": DataSheet(16, 900, 15.7, 125.0, False),
    "a100-40gb": DataSheet(40, 1555, 19.5, 312.0, True),
    "a100-80gb": DataSheet(80, 2039, 19.5, 312.0, True),
    "h100": DataSheet(79, 3350, 67.0, 989.0, True),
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
