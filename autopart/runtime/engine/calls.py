"""Checking a call against what capture assumed."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autopart.errors import AutopartWarning, InputError, UncapturedCall
from autopart.frontend.batches import by_name, flatten
from autopart.frontend.call_text import call_as_text
from autopart.ir.interface import Interface, Variant
from autopart.ir.manifest import LOSS_ONLY
from autopart.ir.sizes import BATCH, evaluate, format_shape, names_in
from autopart.ops import autocast
from autopart.ops.dtypes import dtype_name


@dataclasses.dataclass(frozen=True)
class MatchedCall:
    """A call of the model, with the captured variant that serves it."""

    variant: Variant
    bit: int  # the variant, as a member of a `VariantSet`
    inputs: dict[str, Tensor]
    sizes: dict[str, int]
    loss_only: bool = False  # whether the caller has no use for the other outputs

    @property
    def port_sizes(self) -> dict[str, int]:
        """What a port's shape may depend on. Slices of the logits are empty if none are wanted."""
        return self.sizes | {LOSS_ONLY: self.loss_only}

    @property
    def rows(self) -> int:
        return self.sizes.get(BATCH, 1)

    def on(self, device: torch.device, read: Container[object]) -> "MatchedCall":
        """Return the call with only the inputs that are `read`, and those on a device."""
        inputs = {n: moved(t, device).contiguous() for n, t in self.inputs.items() if n in read}
        return dataclasses.replace(self, inputs=inputs)


def moved(value: Any, device: torch.device) -> Any:
    """Put a value on a device, if it is a tensor, without making the host wait for that GPU."""
    if not isinstance(value, Tensor):
        return value
    return value.to(device, non_blocking=device.type == "cuda")


def match(
    interface: Interface,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    training: bool,
    take_totals: Callable[[MatchedCall], Any] = lambda call: None,
    is_part: bool = False,
) -> MatchedCall:
    """Find the variant that serves a call, or raise an `InputError` that says why none does.

    Variants that differ by a branch on the inputs are told apart by `take_totals`, which raises
    if the batch takes another branch than the variant. If the call `is_part` of a batch, the
    conditions on the number of rows are left for the caller to check on all of them.
    """
    named = by_name(args, kwargs, interface.positional)
    tensors, constants = flatten(named, interface.defaults)
    check_autocast(interface)
    if interface.caches and named.get("use_cache") is None:
        _warn_if_packed(tensors)
    calls, errors = [], []
    for index in _variants_for(interface, tensors, constants, training):
        try:
            calls.append(_checked(interface.variants[index], 1 << index, tensors, is_part))
        except InputError as error:
            errors.append(error)
    if not calls:
        raise errors[0]
    for call in calls[:-1]:
        with contextlib.suppress(RuntimeError, IndexError):
            take_totals(call)
            return call
    return calls[-1]


def _warn_if_packed(tensors: Mapping[str, Tensor]) -> None:
    """Transformers keeps packed texts apart only without a cache, which the stages never have."""
    positions = tensors.get("position_ids")
    if positions is not None and "attention_mask" not in tensors and (positions.diff() != 1).any():
        warnings.warn(
            "position_ids jump, so each stretch is taken as a text that sees no other. The "
            "original does that only with use_cache=False, and otherwise lets them see each other. "
            "Pass use_cache=False if you mean packed texts, or else an attention_mask.",
            AutopartWarning,
            stacklevel=3,
        )


def lacking_call(
    interface: Interface, args: Sequence[Any], kwargs: Mapping[str, Any], training: bool
) -> str | None:
    """Return a call as text, if no variant has its arguments and it can be written so."""
    tensors, constants = flatten(by_name(args, kwargs, interface.positional), interface.defaults)
    try:
        _variants_for(interface, tensors, constants, training)
    except UncapturedCall:
        return call_as_text(interface.variants[0].inputs, tensors, constants)
    return None


def check_device(interface: Interface, device: torch.device) -> None:
    if interface.device_type not in ("", device.type):
        raise InputError(
            f"The model computes something else on {device.type}, and the stages hold what it does "
            f"on {interface.device_type}. Run them there, or partition again for {device.type}."
        )


def check_autocast(interface: Interface) -> None:
    """Refuse a caller's autocast that differs from the stages' own. Leaving it off is fine."""
    own = interface.autocast
    for state in {*map(autocast.state_on, autocast.DEVICE_TYPES)} - {"", own}:
        made = f"with --autocast {own}" if own else "without autocast"
        raise InputError(
            f"This call is under torch.autocast to {state}, and the stages were captured {made}. "
            f"Turn it off, or partition with --autocast {state}."
        )


def _checked(
    variant: Variant, bit: int, tensors: Mapping[str, Tensor], is_part: bool
) -> MatchedCall:
    for given in variant.inputs:
        tensor = tensors[given.path]
        if dtype_name(tensor.dtype) != given.dtype:
            raise UncapturedCall(
                f"{given.path} is {dtype_name(tensor.dtype)}, and the bundle was made for "
                f"{given.dtype}."
            )
        if tensor.dim() != len(given.shape) or not tensor.numel():
            raise _misshapen(given.path, tensor, given.shape, {})
        if given.batch_axis is not None and tensor.shape[given.batch_axis] % given.rows_per_example:
            raise UncapturedCall(
                f"{given.path} has {tensor.shape[given.batch_axis]} rows, and the model needs "
                f"{given.rows_per_example} equal groups of them."
            )
    sizes = variant.sizes_of({path: tensor.shape for path, tensor in tensors.items()})
    for given in variant.inputs:
        if tuple(evaluate(size, sizes) for size in given.shape) != tensors[given.path].shape:
            raise _misshapen(given.path, tensors[given.path], given.shape, sizes)
    for guard in variant.guards:
        if not evaluate(guard, sizes) and not (is_part and names_in(guard) == {BATCH}):
            raise UncapturedCall(
                f"The stages hold only where {guard}, and this batch has {_listed(sizes)}. "
                "Pad or cut the inputs, or partition with an example of these sizes."
            )
    return MatchedCall(
        variant, bit, {given.name: tensors[given.path] for given in variant.inputs}, sizes
    )


def _variants_for(
    interface: Interface, tensors: Mapping[str, Tensor], constants: dict[str, str], training: bool
) -> list[int]:
    paths = set(tensors)
    calls: dict[str, None] = {}
    lacking: list[str] = []
    found = []
    for index, variant in enumerate(interface.variants):
        if variant.training == training:
            own = [given.path for given in variant.inputs]
            calls[_call_text(own, variant.constants)] = None
            if variant.constants == constants and set(own) == paths:
                found.append(index)
            elif variant.constants == constants:
                lacking += [path for path in own if set(own) - {path} == paths]
    if found:
        return found
    for given in interface.variants[0].inputs:
        if any(path.startswith(f"{given.path}.") for path in constants):
            raise InputError(f"{given.path} must be a tensor, and is a list or a dict.")
    if not calls:
        raise InputError(
            "This bundle was made for inference only. "
            "Call eval(), or partition again without --inference."
        )
    remedy = f"Add {lacking[0]}. Or partition" if lacking else "Partition"
    how = "such a batch, or add one to `other_batches`"
    if text := call_as_text(interface.variants[0].inputs, tensors, constants):
        how = f"--other-batch {text!r}, or in Python other_batches=[{text!r}]"
    raise UncapturedCall(
        f"The bundle has no graph for the call {_call_text(sorted(paths), constants)}. "
        f"It has {' and '.join(calls)}. {remedy} with {how}."
    )


def _call_text(paths: Sequence[str], constants: Mapping[str, str]) -> str:
    return f"({', '.join([*paths, *(f'{path}={value}' for path, value in constants.items())])})"


def _listed(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def _misshapen(
    path: str, tensor: Tensor, shape: Sequence[int | str], sizes: Mapping[str, int]
) -> UncapturedCall:
    message = (
        f"{path} has the shape {list(tensor.shape)}, and the bundle needs {format_shape(shape)}"
    )
    for axis, size in enumerate(shape if len(shape) == tensor.dim() else ()):
        if isinstance(size, int) and size != tensor.shape[axis]:
            return UncapturedCall(
                f"{message}: the model fixes axis {axis} of {path} at {size}. "
                "Pad or cut to that, or partition again."
            )
    return UncapturedCall(f"{message} with {_listed(sizes)}." if sizes else f"{message}.")
