"""How a bundle's stage files fit together."""

from typing import Any, ClassVar

from msgspec import field

from autopart.ir.divisions import Division
from autopart.ir.files import Document, Record, require
from autopart.ir.generation import CacheLayout
from autopart.ir.interface import Interface, OtherShapes, VariantSet, variants_shape
from autopart.ir.model_source import Source
from autopart.ir.sizes import Size

MANIFEST_FILE = "manifest.json"
PLAN_FILE = "plan.json"
PROFILE_FILE = "profile.json"
TOTALS_FILE = "totals.py"
PIPELINE_FILE = "pipeline.py"
CONSTANTS_FILE = "constants.safetensors"
LOSS_ONLY = "loss_only"  # a flag that belongs to no variant: the caller needs no other output


def stage_file(index: int) -> str:
    return f"stage_{index:02d}.py"


class Port(Record, frozen=True):
    """A value that a stage returns."""

    name: str
    value: int
    dtype: str
    shape: tuple[Size, ...] | None
    variants: VariantSet  # elsewhere it is None
    needs_grad: VariantSet = 0
    order: tuple[int, ...] = ()
    readers: tuple[int, ...] = ()  # stages
    other_shapes: OtherShapes = ()

    def shape_in(self, variant: VariantSet) -> tuple[Size, ...]:
        return variants_shape(self.shape, self.other_shapes, variant)


class StagePorts(Record, frozen=True):
    # Each argument is a total or an earlier stage's value, or by name an input, a size, a flag or
    # the device.
    arguments: dict[str, int | str]
    results: tuple[Port, ...]
    state: dict[str, int]  # the value behind each of its parameters and buffers
    opaque_modules: tuple[str, ...] = field(default=(), name="kept")  # by path


class Pretrained(Record, frozen=True):
    """What it takes to read and write a Transformers model's checkpoints."""

    config: dict[str, Any]
    generation_config: dict[str, Any] | None = None
    renamed: dict[str, str] = field(default_factory=dict)  # to the name that it is stored under
    converted: tuple[str, ...] = ()  # those that are stored in another form, such as in parts
    tied: tuple[str, ...] = ()  # the names that loading ties to another, and that need no storing
    origin: str = ""  # where a model that was not given by name was loaded from
    adapter_config: dict[str, Any] | None = None  # of a PEFT model
    adapter_names: dict[str, str] = field(default_factory=dict)
    own_generation: tuple[str, ...] = ()  # the methods of that which a user's class has replaced


class Manifest(Document, frozen=True):
    """What the runtime needs to know of a bundle, beside its plan."""

    FORMAT: ClassVar[str] = "manifest"
    VERSION: ClassVar[int] = 2
    REMEDY: ClassVar[str] = "`autopart partition` writes the bundle again."

    source: Source
    source_from_bundle: str  # the source's path as seen from the bundle, if it has a path
    weights_from_bundle: str
    checkpoint_prefix: str  # that a checkpoint's names may lack, or have in addition
    graph: str
    layout: str  # a fingerprint of the cuts that the stage files were written for
    interface: Interface
    flags: dict[str, VariantSet]
    result_names: dict[int, str]  # the keys under which pipeline.py returns values
    written: tuple[int, ...]  # the buffers that the forward pass updates
    totals: StagePorts
    stages: tuple[StagePorts, ...]
    files: dict[str, str]  # a fingerprint of each as it was written, to tell if it has been edited
    is_bare: bool = False  # whether the source was a config.json without weights
    pretrained: Pretrained | None = None
    # For each user's module that opaque code imports: its file from the bundle, and in full.
    imports: dict[str, tuple[str, str]] = field(default_factory=dict)
    divided: dict[int, Division] = field(default_factory=dict)  # the stages hold parts of these
    conditional: tuple[int, ...] = ()  # see `Divisions`
    opaque_backward: str = ""  # likewise
    cache: CacheLayout | None = None  # if the stages are one of generation's passes

    def __post_init__(self) -> None:
        require(self.stages and self.interface.variants, "it has no stages or no variants")
        made = {port.value for port in self.totals.results}
        for index, stage in enumerate(self.stages):
            received = {source for source in stage.arguments.values() if isinstance(source, int)}
            require(received <= made, f"stage {index} takes a value that no stage returns")
            require(set(stage.state.values()) <= self.interface.state.keys(), "a tensor is unknown")
            made.update(port.value for port in stage.results)
        for value, division in self.divided.items():
            shape = self.interface.state[value].shape if value in self.interface.state else ()
            is_whole = shape[division.axis :][:1] == (sum(division.sections),)
            require(is_whole and division.axis >= 0, "a divided tensor has another shape")
        for variant in self.interface.variants:
            results = {*variant.output.values(), variant.loss} - {None}
            require(results <= made, "an output is returned by no stage")
