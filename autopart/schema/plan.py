"""The cuts, the placement and the schedule, with what the simulator predicts for them."""

from typing import ClassVar, Literal

from autopart.errors import AutopartError
from autopart.schema import schedule
from autopart.schema.cluster import Cluster
from autopart.schema.files import Document, Record, digest, require
from autopart.schema.schedule import Schedule
from autopart.schema.sizes import BATCH
from autopart.schema.targets import TARGETS

Optimizer = Literal["sgd", "adamw", "adafactor"]
MAX_MICROBATCHES = 16384
MAX_SCHEDULE = 2**18  # a replica's devices times its microbatches


def check_size(depth: int, microbatches: int) -> None:
    if microbatches > MAX_MICROBATCHES or depth * microbatches > MAX_SCHEDULE:
        raise AutopartError(
            f"A pipeline of {depth} devices and {microbatches} microbatches is too large: the limits "
            f"are {MAX_MICROBATCHES:,} microbatches, and {MAX_SCHEDULE:,} for the product of the two. "
            "Use --replicas, or fewer --microbatches. A step takes more rows than planned as it is."
        )


class Anchor(Record, frozen=True):
    """Names an op: the one at this position among those directly in this module."""

    module: str
    position: int


class Stage(Record, frozen=True):
    start: Anchor
    device: int
    recompute: bool = False  # all of it, as an action of its own
    recomputed_blocks: tuple[str, ...] = ()  # each inside the backward pass


class Transfer(Record, frozen=True):
    """What one stage hands to another for each microbatch: gradients, if to an earlier one."""

    source: int
    target: int
    values: tuple[str, ...]
    bytes: int


class StageFigures(Record, frozen=True):
    modules: str
    parameters: int
    forward: float
    backward: float
    recomputation: float
    saved_bytes: int  # for each microbatch in flight
    working_bytes: int  # that one pass needs on top of those, with backward unsplit


class DeviceFigures(Record, frozen=True):
    parameters: int
    busy: float
    memory: dict[str, int]  # by kind, at the peak

    @property
    def peak_memory(self) -> int:
        return sum(self.memory.values())


class Prediction(Record, frozen=True):
    step_time: float
    lower_bound: float
    balance: float
    utilization: float
    stages: tuple[StageFigures, ...]
    devices: tuple[DeviceFigures, ...]
    baselines: dict[str, float | None]


class Plan(Document, frozen=True):
    FORMAT: ClassVar[str] = "plan"
    REMEDY: ClassVar[str] = "`autopart plan PROFILE -n N` writes one."

    model: str
    graph: str  # the profile's fingerprint
    origin: str  # of the costs
    dtype: str
    sizes: dict[str, int]  # of one microbatch
    optimizer: Optimizer
    inference: bool
    replicas: int  # replica r runs on the cluster's r-th run of `depth` devices
    repeat_small_layers: bool  # whether each stage runs the `repeatable` ops that it needs
    coupled: tuple[str, ...]
    notes: tuple[str, ...]
    stages: tuple[Stage, ...]
    transfers: tuple[Transfer, ...]
    prediction: Prediction
    cluster: Cluster
    schedule: Schedule
    target: str = ""  # that it was solved for, and that the prediction is for

    @property
    def depth(self) -> int:
        """The number of devices in one replica."""
        return len(self.schedule.devices)

    @property
    def rows(self) -> int:
        """In a step."""
        return self.schedule.microbatches * self.replicas * self.sizes.get(BATCH, 1)

    @property
    def placement(self) -> list[int]:
        return [stage.device for stage in self.stages]

    @property
    def edges(self) -> list[tuple[int, int]]:
        return [(transfer.source, transfer.target) for transfer in self.transfers]

    @property
    def layout(self) -> str:
        """A fingerprint of what the stage files depend on."""
        return digest(
            [self.graph, self.repeat_small_layers, [stage.start for stage in self.stages]]
        )

    def __post_init__(self) -> None:
        count, microbatches = len(self.stages), self.schedule.microbatches
        require(self.target in TARGETS, f"there is no target {self.target!r}")
        require(set(self.placement) == set(range(self.depth)), "stages and devices do not match")
        require(
            self.depth * self.replicas == len(self.cluster.devices), "the device count is wrong"
        )
        require(1 <= microbatches <= MAX_MICROBATCHES, "the microbatch count is out of range")
        require(all(0 <= end < count for edge in self.edges for end in edge), "a transfer is stray")
        figures = self.prediction
        require(
            len(figures.stages) == count and len(figures.devices) == self.depth,
            "figures are missing",
        )
        require(figures.step_time > 0 and figures.lower_bound > 0, "a time is out of range")
        actions = self.schedule.actions()
        schedule.check(actions, self.placement, self.edges, microbatches, not self.inference)
        for kind, stage, *_ in (action for own in actions for action in own):
            if kind == schedule.RECOMPUTE:
                require(self.stages[stage].recompute, f"stage {stage} is not marked `recompute`")
        recomputes = sum(action.kind == schedule.RECOMPUTE for own in actions for action in own)
        marked = sum(stage.recompute for stage in self.stages)
        require(recomputes == marked * microbatches, "a stage marked `recompute` lacks R actions")
