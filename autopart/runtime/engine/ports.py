"""Calling a generated module through the ports that the manifest describes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from autopart.compat import internals
from autopart.errors import FileError
from autopart.ir.manifest import LOSS_ONLY, Manifest, Port, StagePorts
from autopart.ir.sizes import UNKNOWN, evaluate_shape
from autopart.ops.dtypes import dtype_name
from autopart.runtime.engine.calls import MatchedCall, moved
from autopart.runtime.loading.tensors import slots_of


def call_module(
    module: nn.Module,
    ports: StagePorts,
    flags: Mapping[str, int],
    call: MatchedCall,
    values: Mapping[int, Any],
    device: torch.device,
) -> dict[int, Any]:
    """Call a generated module on totals and earlier results, and return this variant's results."""
    named = {"device": device, **call.sizes, **call.inputs}
    named |= {flag: bool(members & call.bit) for flag, members in flags.items()}
    if LOSS_ONLY in flags:
        named[LOSS_ONLY] = call.loss_only
    returned = module(
        *(named.get(s) if isinstance(s, str) else values.get(s) for s in ports.arguments.values())
    )
    results = [returned] if len(ports.results) == 1 else list(returned or ())
    if len(results) != len(ports.results):
        raise FileError(
            f"{type(module).__name__} returns {len(results)} values, and must return "
            f"{len(ports.results)}."
        )
    present = [
        pair for pair in zip(ports.results, results, strict=True) if pair[0].variants & call.bit
    ]
    for port, result in present:
        if port.readers:
            _check(type(module).__name__, port, result, call)
    return {port.value: result for port, result in present}


def take_totals(
    totals: nn.Module | None, manifest: Manifest, call: MatchedCall, device: torch.device
) -> dict[int, Any]:
    """Return what is counted or decided for the whole batch, with its tensors on `device`.

    `totals` runs where its buffers are, or else where the batch is. The CPU waits for no GPU.
    """
    if totals is None:
        return {}
    read = manifest.totals.arguments.values()
    inputs = (tensor for name, tensor in call.inputs.items() if name in read)
    where = next((t.device for t in (*totals.buffers(), *inputs)), torch.device("cpu"))
    whole = call.on(where, read)
    found = call_module(totals, manifest.totals, manifest.flags, whole, {}, where)
    return {value: moved(total, device) for value, total in found.items()}


class HostCopies:
    """Keeps a module's buffers on the host, so that what it decides waits for no GPU."""

    def __init__(self, module: nn.Module) -> None:
        self._slots = [(slot, slot.tensor) for slot in slots_of(module)]
        self._versions: list[int] = []

    def refresh(self) -> None:
        """Copy them again if one has changed, as by `restore`."""
        versions = [internals.version(buffer) for _, buffer in self._slots]
        if versions != self._versions:
            self._versions = versions
            for slot, buffer in self._slots:
                slot.put(buffer.cpu())


def _check(stage: str, port: Port, result: Any, call: MatchedCall) -> None:
    """Refuse a result that differs from the manifest, by which its receiver sizes its buffer."""
    assert port.shape is not None and UNKNOWN not in port.shape
    expected = port.dtype, list(evaluate_shape(port.shape_in(call.bit), call.port_sizes))
    found = (
        (dtype_name(result.dtype), list(result.shape))
        if isinstance(result, Tensor)
        else (type(result).__name__, "")
    )
    if found != expected:
        raise FileError(
            f"{stage} returns {port.name} as {found[0]} {found[1]}, and its readers expect "
            f"{expected[0]} {expected[1]}."
        )
