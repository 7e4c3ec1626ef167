"""The calls on which the pipeline and the original are compared."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from autopart.frontend.batches import flatten, map_leaves
from autopart.ir.interface import Interface

Results = dict[str, dict[str, Any]]  # by kind, such as "gradients", and then by name


class Trial(NamedTuple):
    label: str
    training: bool
    backward: bool  # whether it is a step, and not only a forward pass
    inputs: dict[str, Any]


def trials_for(interface: Interface, named: dict[str, Any], inference: bool) -> list[Trial]:
    """Return a trial for each variant that can be called with the example's inputs."""
    offered = dict(named)
    if isinstance(named.get("labels"), Tensor) and "decoder_input_ids" not in named:
        offered["decoder_input_ids"] = named["labels"].clamp(min=0)
    trials = []
    for variant in interface.variants:
        wanted = {*(given.path for given in variant.inputs), *variant.constants}
        arguments = {path.partition(".")[0] for path in wanted}
        chosen = {name: item for name, item in offered.items() if name in arguments}
        tensors, constants = flatten(chosen, interface.defaults)
        if {*tensors, *constants} != wanted or constants != variant.constants:
            continue
        missing = [name for name in named if name not in chosen and isinstance(named[name], Tensor)]
        label = "training" if variant.training else "evaluation"
        label += f" without {', '.join(missing)}" if missing else ""
        steps = variant.loss is not None and not inference
        if not variant.training or not (steps or missing):
            trials.append(Trial(label, variant.training, False, chosen))
        if steps:
            trials.append(Trial(label, variant.training, True, chosen))
    # Training comes last, since it updates buffers.
    return sorted(trials, key=lambda trial: trial.training)


def results_of(output: Any) -> dict[str, Any]:
    """Return an output's leaves by their paths."""
    leaves: dict[str, Any] = {}
    map_leaves(lambda path, leaf: leaves.setdefault(path or "output", _on_cpu(leaf)), output)
    return leaves


def step_results(loss: Any, gradients: Mapping[str, Any], model: Any) -> Results:
    """Return what a step leaves behind in a model or a `Pipeline`."""
    return {
        "loss": {"loss": _on_cpu(loss)},
        "gradients": {name: _on_cpu(gradient) for name, gradient in gradients.items()},
        "buffers": {name: _on_cpu(buffer) for name, buffer in model.named_buffers()},
    }


def _on_cpu(leaf: Any) -> Any:
    return leaf.detach().cpu() if isinstance(leaf, Tensor) else leaf
