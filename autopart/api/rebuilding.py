"""A bundle's Transformers model, built again from the config that the bundle records."""

from torch import nn

from autopart.ops.dtypes import dtype_named
from autopart.runtime.loading.bundle import Bundle
from autopart.runtime.loading.tensors import slots_of


def rebuilt_model(bundle: Bundle, with_adapter: bool = False) -> nn.Module | None:
    """Return it without weights, and with the dtypes, ties and frozen weights of the bundle."""
    from autopart.frontend import skeleton

    assert bundle.manifest.pretrained is not None
    build = skeleton.with_any_adapter if with_adapter else skeleton.build
    model: nn.Module | None = build(bundle.manifest.pretrained, bundle.source)
    if model is None:
        return None
    slots, constants = {slot.name: slot for slot in slots_of(model)}, bundle.constants()
    for state in bundle.interface.state.values():
        own, dtype = [slots[n] for n in state.names if n in slots], dtype_named(state.dtype)
        if not own:
            continue
        tensor = constants[state.name] if not state.in_checkpoint else own[0].tensor.to(dtype)
        if state.kind == "parameter":
            tensor = nn.Parameter(tensor.detach(), state.trainable)
        for slot in own:
            slot.put(tensor)
    return model.train(bundle.interface.training)
