"""The weights of a plan with sharding or tensor parallelism. The optimizer gets DTensors.

Those are float32 where a trained weight is narrower, and so serve as its master copy. A stage
computes with plain tensors, which are made from them before each call, or by FSDP for each use.
"""

import contextlib
from collections.abc import Callable, Container, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from autopart.errors import AutopartError
from autopart.ops.dtypes import dtype_named, is_narrow
from autopart.runtime.comm.buckets import Finish, Summed, in_buckets, is_worth_dividing, start_sum
from autopart.runtime.comm.transport import DistributedTransport, Transport
from autopart.runtime.loading.bundle import Bundle
from autopart.runtime.loading.slices import Slices, local_of
from autopart.runtime.loading.tensors import Tensors
from autopart.runtime.weights.fully_sharded import fully_sharded
from autopart.runtime.weights.held import HeldWeights

_REPLICAS, _TENSOR = "replicas", "tensor"  # the names of the mesh's axes


class MeshWeights(HeldWeights):
    def __init__(
        self, bundle: Bundle, slices: Slices, tensors: Tensors, transport: Transport
    ) -> None:
        if not isinstance(transport, DistributedTransport):
            raise AutopartError(
                f"{bundle.plan.layout_flags[0]} needs torch.distributed. Leave out `transport`."
            )
        self._bundle, self._slices, self._transport = bundle, slices, transport
        self._state, self._rank, plan = bundle.interface.state, transport.rank, bundle.plan
        # Tensor parallelism divides first, so it is the outer axis.
        groups = {_TENSOR: slices.tensor_group_of(self._rank)} if plan.tensor_parallel > 1 else {}
        groups |= {_REPLICAS: slices.replicas_of(self._rank)} if plan.shard != "none" else {}
        self._mesh = transport.device_mesh(groups)
        self._lines = {name: transport.device_mesh({name: group}) for name, group in groups.items()}
        bundle.tensor_mesh = self._lines.get(_TENSOR)
        self.scatter = self._reduce_scatter if _REPLICAS in groups else None
        self.used, self.shown, self.shards = {}, {}, {}
        self._own: dict[int, Tensor] = {}  # the elements behind each DTensor
        self._in_fsdp: dict[int, DTensor] = {}  # its own parameters, which share those elements
        self._gathered = slices.gathered_by_fsdp(self._rank)
        for value in slices.held_by(self._rank):
            self.shown[value] = torch.empty(0)  # which keeps the model's order
            if self._state[value].kind != "parameter":
                self.used[value] = self.shown[value] = tensors.get(value)
            elif value not in self._gathered:
                self._hold(value, tensors)

    def _master_dtype(self, value: int) -> torch.dtype:
        state = self._state[value]
        is_trained = state.trainable and not self._bundle.plan.inference
        dtype = dtype_named(state.dtype)
        return torch.float32 if is_trained and is_narrow(dtype) else dtype

    def _read(self, value: int, tensors: Tensors) -> Tensor:
        """Return this rank's elements, rounded as the model's own dtype would round them."""
        own = self._slices.take(value, self._rank, tensors.whole(value))
        return own.to(dtype_named(self._state[value].dtype))

    def _hold(self, value: int, tensors: Tensors) -> None:
        state, shape = self._state[value], self._slices.part_shape(value, self._rank)
        part = torch.zeros(shape, dtype=dtype_named(state.dtype), device=self._transport.device)
        self.used[value] = tensors.loaded[value] = weight = nn.Parameter(part, state.trainable)
        own = part[self._slices.rows(value, self._rank)] if shape else part
        own.copy_(self._read(value, tensors))
        if (dtype := self._master_dtype(value)) != part.dtype:
            own, weight.grad_dtype = own.to(dtype), dtype
        self._show(value, own)

    def _show(self, value: int, own: Tensor) -> None:
        self._own[value] = own
        self.shown[value] = nn.Parameter(self.spread(value, own), self._state[value].trainable)
        if self._slices.is_sharded(value):
            self.shards[value] = own.detach()

    def spread(self, value: int, own: Tensor) -> Tensor:
        """Return the DTensor of which this rank has these elements, laid out as a weight is."""
        division, placements = self._bundle.manifest.divided.get(value), list[Placement]()
        is_part = division is not None and not division.is_vocabulary
        if _TENSOR in self._lines:
            placements.append(Shard(division.axis) if division and is_part else Replicate())
        if _REPLICAS in self._lines:
            placements.append(Shard(0) if self._slices.is_sharded(value) else Replicate())
        shape = self._state[value].shape if is_part else self._slices.part_shape(value, self._rank)
        return _from_local(own, self._mesh, placements, shape)

    def fill(self, stage: nn.Module, index: int, tensors: Tensors) -> None:
        if self._bundle.plan.shard == "full":
            state = self._bundle.manifest.stages[index].state
            empty = {
                value: self._empty(value) for value in self._gathered.intersection(state.values())
            }
            named = {name: empty[value] for name, value in state.items() if value in empty}
            plan, mesh = self._bundle.plan, self._lines[_REPLICAS]
            blocks, dtype = plan.stages[index].sharded_blocks, dtype_named(plan.dtype)
            made = fully_sharded(stage, blocks, named, dtype, mesh, self._transport.device)
            for value, parameter in {state[name]: each for name, each in made.items()}.items():
                self._in_fsdp[value] = tensors.loaded[value] = parameter
                self._show(value, local_of(parameter).detach().copy_(self._read(value, tensors)))
        tensors.fill(stage)

    def _empty(self, value: int) -> nn.Parameter:
        shape, dtype = self._slices.part_shape(value, self._rank), self._master_dtype(value)
        is_trained = self._state[value].trainable and not self._bundle.plan.inference
        return nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), is_trained)

    @torch.no_grad()
    def refresh(self) -> None:
        """No rank can tell whether another's optimizer has stepped, so each call does this."""
        summed: dict[int, Summed] = {}
        for value, own in self._own.items():
            if not self._bundle.plan.inference:
                weight = self._in_fsdp[value] if value in self._in_fsdp else self.used[value]
                weight.requires_grad_(self.shown[value].requires_grad)
            if (part := self.used.get(value)) is None:
                continue
            if value not in self.shards:
                if part.dtype != own.dtype:
                    part.copy_(own)
            elif is_worth_dividing(part, self._bundle.plan.replicas):
                line = self._lines[_REPLICAS]
                with self._transport.waiting_on_device():
                    part.copy_(
                        _from_local(own.to(part.dtype), line, [Shard(0)], part.shape).full_tensor()
                    )
            else:
                summed[value] = Summed(part.detach(), self._slices.replicas_of(self._rank))
        # Summing with zeros gathers many weights at once, whatever their sizes, and in place.
        for bucket in in_buckets(summed, summed):
            for value in bucket:
                part, rows = self.used[value], self._slices.rows(value, self._rank)
                part[rows], part[: rows.start], part[rows.stop :] = self._own[value], 0, 0
            terms = [summed[value].weight for value in bucket]
            start_sum(self._transport, terms, summed[bucket[0]].ranks)()

    def _reduce_scatter(self, gradient: Tensor) -> Finish:
        line = self._lines[_REPLICAS]
        with self._transport.waiting():
            terms = DTensor.from_local(gradient.contiguous(), line, [Partial()])
            shard = terms.redistribute(line, [Shard(0)], async_op=True).to_local()

        def finish() -> list[Tensor]:
            with self._transport.waiting_on_device():
                return [shard.wait() if hasattr(shard, "wait") else shard]

        return finish

    @contextlib.contextmanager
    def adding(
        self, left_wide: Container[Tensor], is_first_copy: Callable[[int], bool]
    ) -> Iterator[None]:
        """Earlier steps' gradients go back to where backward adds, so that none is held twice."""
        for value in self._own:
            earlier, self.shown[value].grad = self.shown[value].grad, None
            if earlier is not None and is_first_copy(value):
                self._resume(value, local_of(earlier))
            del earlier
        try:
            yield
        finally:
            for value in self._own:
                holder = self.shards[value] if value in self.shards else self.used[value]
                if (total := holder.grad) is not None:
                    self.shown[value].grad, holder.grad = self.spread(value, total.to_dense()), None

    @torch.no_grad()
    def _resume(self, value: int, earlier: Tensor) -> None:
        if (parameter := self._in_fsdp.get(value)) is not None:
            parameter.grad = _from_local(
                earlier, parameter.device_mesh, [Shard(0)], parameter.shape
            )
        elif value in self.shards:
            self.used[value].grad = whole = torch.zeros_like(self.used[value], dtype=earlier.dtype)
            whole[self._slices.rows(value, self._rank)] = earlier
        else:
            self.used[value].grad = earlier

    def take_scattered(self) -> list[int]:
        made = {value: each.grad for value, each in self._in_fsdp.items() if each.grad is not None}
        for value, gradient in made.items():
            self.shards[value].grad, self._in_fsdp[value].grad = local_of(gradient), None
        return list(made)


def _from_local(
    own: Tensor, mesh: DeviceMesh, placements: list[Placement], shape: Sequence[int]
) -> DTensor:
    """The shape is given, since the ranks' parts may differ in size."""
    like = torch.empty(shape, device="meta")
    return DTensor.from_local(own, mesh, placements, shape=like.shape, stride=like.stride())
