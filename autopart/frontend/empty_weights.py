"""Building a model without the memory for its weights."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary


class _StayPut(TorchFunctionMode):
    """Ignores requests for a device, so that a model that calls `.cuda()` builds anywhere."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func in (Tensor.cuda, Tensor.cpu):
            return args[0]
        if func is Tensor.to:
            dtypes = [getattr(item, "dtype", item) for item in (*args[1:], *kwargs.values())]
            return func(
                args[0], next((d for d in dtypes if isinstance(d, torch.dtype)), args[0].dtype)
            )
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type != "meta":
            kwargs["device"] = "cpu"
        return func(*args, **kwargs)


def empty_state(model: nn.Module) -> dict[str, Tensor]:
    """Return a state dict without values, in which even tied names have a tensor each."""
    return {name: torch.empty_like(t, device="meta") for name, t in model.state_dict().items()}


def staying_on_cpu() -> TorchFunctionMode:
    return _StayPut()


def without_weights() -> contextlib.AbstractContextManager[None]:
    """Build modules with their parameters on the meta device.

    Unlike under `torch.device("meta")`, buffers keep their values: some are in no checkpoint.
    """
    return only_weights(lambda _: False)


@contextlib.contextmanager
def only_weights(keeps: Callable[[nn.Parameter], bool | None]) -> Iterator[None]:
    """`keeps` sees each new parameter's empty stand-in, and says whether to keep the real one."""
    emptied = WeakIdKeyDictionary()

    def empty(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        if parameter.is_meta or nn.parameter.is_lazy(parameter):
            return parameter
        if parameter not in emptied:
            stand_in = nn.Parameter(
                torch.empty_like(parameter, device="meta"), parameter.requires_grad
            )
            emptied[parameter] = parameter if keeps(stand_in) else stand_in
        return emptied[parameter]

    hook = register_module_parameter_registration_hook(empty)  # type: ignore[arg-type]
    with hook, _StayPut():
        yield
