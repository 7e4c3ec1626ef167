"""What each op costs. It holds all that planning needs, so planning needs no model."""

from collections.abc import Iterable
from typing import ClassVar, Literal

from msgspec import field
from msgspec.structs import astuple, replace

from autopart.ir import hardware
from autopart.ir.divisions import Divisions, TensorSplit, VocabularySplit
from autopart.ir.files import Document, Record, require
from autopart.ir.generation import CacheLayout
from autopart.ir.hardware import DataSheet, Link, Work, sheet_called
from autopart.ir.kernel_times import (
    Attention,
    Product,
    attention_seconds,
    elementwise_seconds,
    product_seconds,
)
from autopart.ir.sizes import BATCH, SEQ
from autopart.ir.units import counted

MOST_JITTER = 0.3
MAX_OPS = 100_000


class Origin(Record, frozen=True):
    """Where the costs came from."""

    kind: Literal["measured", "estimated"]
    device: str  # a processor's name, or the key of a data sheet
    is_gpu: bool
    memory: int
    torch_version: str
    threads: int = 0
    busy_cores: int = 0  # that were kept at work meanwhile, as other ranks would keep them
    link: Link | None = None  # between two ranks of that host
    own_sheet: DataSheet | None = None  # the user's, if the costs were estimated from that

    @property
    def data_sheet(self) -> DataSheet | None:
        """The one that the costs were estimated from, or that of the GPU they were measured on."""
        return self.own_sheet or (sheet_called(self.device) if self.is_gpu else None)

    @property
    def estimated_from(self) -> DataSheet | None:
        return self.data_sheet if self.kind == "estimated" else None

    def __str__(self) -> str:
        if self.kind == "estimated":
            return f"estimated from the {self.device} data sheet"
        threads = f", {counted(self.threads, 'thread')}" if self.threads else ""
        if self.busy_cores:
            threads += f" of {self.threads + self.busy_cores} busy"
        return f"measured on {self.device}{threads}, torch {self.torch_version}"


class Cost(Record, frozen=True):
    """What one distinct op and shape costs. Triples are (forward, input and weight gradient)."""

    seconds: tuple[float, float, float] = (0.0, 0.0, 0.0)
    work: tuple[Work, Work, Work] = (Work(), Work(), Work())
    saved_bytes: int = 0  # kept for backward, beside the op's inputs and outputs
    forward_temporary: int = 0
    backward_temporary: int = 0
    deferrable: bool = False  # whether the runtime can leave the weight gradient for later
    launch_seconds: tuple[float, float, float] = (0.0, 0.0, 0.0)  # the host's, to queue for a GPU
    precision: str = ""  # of its products, if not the profile's dtype: a dtype, or "tf32"
    is_attention: bool = False  # its work is that of a fused kernel
    starts_graph: bool = False  # the first op of a compiled graph
    products: tuple[Product, ...] = ()  # those kernels of `work` that multiply matrices
    attention: Attention | None = None
    normalizes: bool = False  # it is, or shares a kernel with, a softmax or a norm
    draws: int = 0  # the random numbers that its compiled forward kernel makes
    link_seconds: tuple[float, float] = (0.0, 0.0)  # of a collective, forward and backward

    def estimated(self, sheet: DataSheet, dtype: str) -> "Cost":
        """Return it with the times that follow from its work. `dtype` is the profile's."""
        seconds = (self._seconds_of(phase, sheet, self.precision or dtype) for phase in range(3))
        launches = [work.kernels * hardware.HOST_KERNEL_SECONDS for work in self.work]
        for phase in (0, 1):
            launches[phase] += hardware.HOST_LAYER_SECONDS if self.deferrable else 0.0
            launches[phase] += hardware.HOST_GRAPH_SECONDS if self.starts_graph else 0.0
        return replace(self, seconds=tuple(seconds), launch_seconds=tuple(launches))

    def _seconds_of(self, phase: int, sheet: DataSheet, precision: str) -> float:
        work = self.work[phase]
        starting = work.kernels * hardware.KERNEL_SECONDS
        if self.attention and work.flops and phase < 2:
            return starting + attention_seconds(sheet, self.attention, precision, phase, work.bytes)
        products = [product for product in self.products if product.phase == phase]
        flops = max(work.flops - sum(product.flops for product in products), 0)
        moved = max(work.bytes - sum(product.bytes for product in products), 0)
        if flops:  # of no known shape
            rest = sheet.seconds(Work(flops, moved, work.kernels), precision, self.is_attention)
        else:
            rest = elementwise_seconds(sheet, moved, self.normalizes, 0 if phase else self.draws)
            rest += starting
        return rest + sum(product_seconds(sheet, product, precision) for product in products)


class Node(Record, frozen=True, array_like=True):
    op: str
    call: int
    cost: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    saves: tuple[int, ...] = ()  # the inputs and outputs that are kept for backward
    scope: Literal["placed", "local", "repeatable"] = "placed"


class ChunkedLoss(Record, frozen=True):
    """A head and its cross-entropy as one op, which is how a step of `Pipeline` runs them."""

    nodes: tuple[int, ...]  # from the head's product to the cross-entropy
    cost: int  # the products' work, all the memory, and all the time if that is measured
    elementwise_cost: int  # the other kernels' work


class Gathered(Record, frozen=True):
    """The last ops, in which rows affect each other. `--coupled exact` runs them once for all."""

    start: int  # the first of those nodes
    row_axes: dict[int, int]  # for each value that they read or make, how many axes grow with rows


class Activation(Record, frozen=True, array_like=True):
    name: str
    bytes: int
    needs_grad: bool = False
    view_of: int | None = None
    sendable: bool = True


class Weight(Record, frozen=True):
    """A parameter or a buffer."""

    name: str
    shape: tuple[int, ...]
    bytes: int
    is_parameter: bool = True
    trainable: bool = True
    written: bool = False  # by the forward pass, so that it can have no copies
    is_part: bool = False  # each tensor-parallel rank has other elements of it


class ModuleCall(Record, frozen=True, array_like=True):
    path: str
    class_name: str
    parent: int | None
    divisible: bool = True


class OtherSize(Record, frozen=True):
    """How a second microbatch size differs from the profile's own: see `resizing.py`."""

    rows: int
    costs: tuple[Cost, ...]
    cost_numbers: dict[int, int]  # which of those takes the place of each of the profile's
    nodes: dict[int, Node]  # by index, those that differ in more than that
    activations: dict[int, Activation]  # those that differ by more than growing with the rows
    chunked_losses: tuple[ChunkedLoss, ...]


class GenerationCosts(Record, frozen=True):
    """What a profile of prefill has for generation. Both passes are given at one row.

    In both, each tensor of the cache is a written weight of no size, which ties its ops together.
    """

    cache: CacheLayout
    new_tokens: int
    decode: "Profile"
    larger_prefills: tuple[OtherSize, ...] = ()
    larger_decodes: tuple[OtherSize, ...] = ()


class Profile(Document, frozen=True):
    """The ops of one microbatch in order, as `nodes`, which name their values by number."""

    FORMAT: ClassVar[str] = "profile"
    VERSION: ClassVar[int] = 2
    REMEDY: ClassVar[str] = "`autopart profile MODEL` writes one."

    model: str
    graph: str  # a fingerprint of the ops and their sizes
    origin: Origin
    dtype: str
    sizes: dict[str, int]
    inference: bool
    coupled: tuple[str, ...]  # modules in which one row affects another
    calls: tuple[ModuleCall, ...]
    weights: dict[int, Weight]
    activations: dict[int, Activation]
    costs: tuple[Cost, ...]
    nodes: tuple[Node, ...]
    pace: float = 0.0  # a fixed product's mean seconds meanwhile, on a CPU with one thread
    jitter: float = 0.0  # by what share an op's time differs from run to run: a standard deviation
    task: str = ""  # of a Transformers model, or "other"; empty for a plain one
    input_bytes: int = 0
    input_readers: tuple[int, ...] = ()  # the nodes that read the batch itself
    outputs: tuple[int, ...] = ()  # the activations that the caller gets
    autocast: str = ""  # the dtype of `torch.autocast` around the whole model
    inner_autocast: tuple[str, ...] = ()  # the other dtypes, of regions inside it
    compiled: bool = False  # whether the costs are those under `torch.compile`
    chunked_losses: tuple[ChunkedLoss, ...] = ()
    gathered: Gathered | None = None
    gathers: bool = False  # whether plans do so unless told otherwise
    update_bandwidth: float = 0.0  # the bytes a second that fused AdamW moved, if it was timed
    other_size: OtherSize | None = None
    global_batch: int = 0  # the rows in a step that plans have, unless told otherwise
    layout: dict[str, str | int | bool] = field(default_factory=dict)  # likewise, as keywords
    profiled_rows: int = 0  # of the profile that this one was resized from, whose `graph` it has
    divisions: Divisions | None = None  # older profiles lack them
    generation: GenerationCosts | None = None
    # These are set in the profiles that the solver derives, which are never stored.
    tp_size: int = 1
    vocabulary_slices: int = 0
    whole_logits: bool = False

    def __post_init__(self) -> None:
        require(len(self.nodes) <= MAX_OPS, f"it has more than the limit of {MAX_OPS:,} ops")
        require(2**20 <= self.origin.memory < 2**60, "the device has no memory")
        require(self.autocast in ("", "bfloat16", "float16"), "`autocast` is no 16-bit dtype")
        if self.other_size:
            rows = {self.sizes.get(BATCH, 0), self.other_size.rows}
            require(len(rows) == 2 and min(rows) >= 1, "`other_size` is no other batch size")
        require(0 <= self.jitter <= MOST_JITTER, "the jitter is out of range")
        require(_are_amounts([self.pace]), "the pace is out of range")
        require(_are_amounts([self.update_bandwidth]), "the update's bandwidth is out of range")
        known = self.origin.kind == "measured" or self.origin.data_sheet
        require(known, f"there is no data sheet for {self.origin.device!r}")
        require(self.calls and self.calls[0].parent is None, "the model's own call is missing")
        for index, call in enumerate(self.calls[1:], start=1):
            require(call.parent in range(index), f"call {index} is orphaned")
        for cost in self.costs:
            work = [n for phase in cost.work for n in (phase.flops, phase.bytes, phase.kernels)]
            memory = (cost.saved_bytes, cost.forward_temporary, cost.backward_temporary)
            shapes = [n for product in cost.products for n in astuple(product)]
            shapes += astuple(cost.attention)[:4] if cost.attention else ()
            amounts = [*cost.seconds, *cost.launch_seconds, *work, *memory, *shapes, cost.draws]
            require(_are_amounts(amounts), "a cost is out of range")
        for weight in self.weights.values():
            require(_are_amounts([weight.bytes, *weight.shape]), f"{weight.name} has a bad size")
        require(_are_amounts(a.bytes for a in self.activations.values()), "a size is out of range")
        require(_are_amounts([self.input_bytes]), "the inputs' size is out of range")
        require(self.activations.keys() >= set(self.outputs), "an output is unknown")
        require(any(node.scope == "placed" for node in self.nodes), "there is no op to place")

        made = set(self.weights)
        for index, node in enumerate(self.nodes):
            consistent = (
                0 <= node.call < len(self.calls)
                and 0 <= node.cost < len(self.costs)
                and made.issuperset(node.inputs)
                and made.isdisjoint(node.outputs)
                and all(value in self.activations for value in node.outputs)
                and set(node.saves) <= {*node.inputs, *node.outputs}
                and all(self.activations[v].view_of in (None, *node.inputs) for v in node.outputs)
            )
            require(consistent, f"node {index} refers to something that is not there")
            made.update(node.outputs)

        if self.gathered:
            require(0 < self.gathered.start < len(self.nodes), "the gathered ops are not there")
            require(
                set(self.gathered.row_axes.values()) <= set(range(9)), "a value has too many axes"
            )

        chunked = [index for loss in self.chunked_losses for index in loss.nodes]
        require(len(set(chunked)) == len(chunked), "a node is in two chunked losses")
        for loss in self.chunked_losses:
            is_there = all(0 <= index < len(self.nodes) for index in loss.nodes)
            is_ordered = bool(loss.nodes) and list(loss.nodes) == sorted(loss.nodes)
            has_costs = all(0 <= c < len(self.costs) for c in (loss.cost, loss.elementwise_cost))
            consistent = is_there and is_ordered and has_costs
            require(consistent, "a chunked loss refers to something that is not there")

        if self.generation:
            self._check_passes(self.generation)

        if self.divisions:
            require(self._has_all_of(self.divisions), "`divisions` refer to what is not there")

    def _check_passes(self, costs: GenerationCosts) -> None:
        require(costs.new_tokens >= 1, "`new_tokens` is out of range")
        require(SEQ in self.sizes or costs.cache.source, "the prompt has no length")
        for own, larger in ((self, costs.larger_prefills), (costs.decode, costs.larger_decodes)):
            rows = [own.sizes.get(BATCH, 0), *(other.rows for other in larger)]
            require(rows[0] == 1 and rows == sorted(set(rows)), "a pass has other sizes")
            names = {weight.name for weight in own.weights.values()}
            has_cache = all(each.weight_name in names for each in costs.cache.tensors)
            require(has_cache and own.outputs, "a pass lacks its logits or a part of the cache")

    def _has_all_of(self, divisions: Divisions) -> bool:
        weights, values, nodes = set(divisions.conditional), set[int](), set[int]()
        if isinstance(split := divisions.tensors, TensorSplit):
            known = {*self.activations, *self.weights}
            for each in split.exchanges:
                is_there = 0 <= each.call < len(self.calls) and 0 <= each.before <= len(self.nodes)
                if not is_there or each.output in known:
                    return False
                known.add(each.output)
                nodes.update(each.readers)
            if not (split.sizes and min(split.sizes) >= 1 and known.issuperset(split.values)):
                return False
            if any(
                value not in self.weights
                or not 0 <= division.axis < len(shape := self.weights[value].shape)
                or sum(division.sections) != shape[division.axis]
                for value, division in split.weights.items()
            ):
                return False
            nodes.update(split.ops)
        if isinstance(vocabulary := divisions.vocabulary, VocabularySplit):
            weights.update(vocabulary.weights)
            values.update([*vocabulary.head, *vocabulary.lookups])
            if len(vocabulary.head) < 2 or vocabulary.words < 1:
                return False
        has_nodes = all(0 <= index < len(self.nodes) for index in nodes)
        return has_nodes and weights <= self.weights.keys() and values <= self.activations.keys()


def _are_amounts(numbers: Iterable[float]) -> bool:
    return all(0 <= number < 1e24 for number in numbers)
