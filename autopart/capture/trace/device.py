"""The device that a model is told it runs on, and the autocast that it runs under.

Traces run on fake CPU tensors. Most models only pass their device on, and one capture serves every
device. A model that asks which type it is gets captured once for each answer. Transformers' own
code always hears "cpu": it asks only to choose among kernels, and the CPU's run anywhere.
"""

import contextlib
import enum
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from autopart.capture.trace.decorators import is_enabled_in_source
from autopart.capture.trace.hooks import Handler
from autopart.compat import internals, patches
from autopart.compat.code_origin import is_machinery, is_users
from autopart.ops import autocast
from autopart.ops.dtypes import dtype_name

_CPU = torch.device("cpu")


class Question(enum.Enum):
    DEVICE_TYPE = enum.auto()
    CPU_AUTOCAST = enum.auto()  # a region that names the CPU


class TypeNeeded(BaseException):
    """Ends a capture that has no answer. A model's own `except Exception` lets it through."""


class TracedDevice:
    def __init__(self, target: str, shown: str | None, outer_autocast: str) -> None:
        """`target` is the type that is planned for, and `shown` the one that the model is told."""
        self.questions: set[Question] = set()
        self.was_read = False  # whether the user's code has taken a tensor's device
        self._shown, self.outer_autocast = shown, outer_autocast
        # `torch.is_autocast_enabled()` means CUDA's, so that follows where a GPU is meant.
        self._autocast_on = ("cpu", "cuda") if "cuda" in (target, shown) else ("cpu",)
        self._device = torch.device("cuda:0") if shown == "cuda" else _CPU
        self._unseen = _UnseenDevice(lambda: self.questions.add(Question.DEVICE_TYPE))
        self._is_enabled: dict[Any, bool] = {}  # by `torch.autocast` object, as it was asked for
        self._regions: list[contextlib.ExitStack] = []

    @property
    def handlers(self) -> dict[Any, Handler]:
        def answering(function: Any, on_gpu: Callable[[Tensor], Any]) -> Handler:
            def handler(caller: FrameType, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
                if is_users(caller) and self._ask(Question.DEVICE_TYPE) == "cuda":
                    return on_gpu(tensor)
                return function(tensor, *args, **kwargs)

            return handler

        on_gpu: dict[Any, Callable[[Tensor], Any]] = {
            Tensor.is_cuda.__get__: lambda _: True,  # type: ignore[attr-defined]
            Tensor.is_cpu.__get__: lambda _: False,  # type: ignore[attr-defined]
            Tensor.get_device: lambda _: 0,
            Tensor.cuda: lambda tensor: tensor,
        }
        handlers = {function: answering(function, answer) for function, answer in on_gpu.items()}
        return handlers | {Tensor.type: self._type}

    def _type(
        self, caller: FrameType, tensor: Tensor, dtype: Any = None, *rest: Any, **options: Any
    ) -> Any:
        """A legacy type's name, such as `torch.cuda.FloatTensor`, holds the device."""
        if isinstance(dtype, str):
            dtype = dtype.replace("torch.cuda.", "torch.")
        if dtype is not None:
            return tensor.type(dtype, *rest, **options)
        is_gpu = is_users(caller) and self._ask(Question.DEVICE_TYPE) == "cuda"
        return tensor.type().replace("torch.", "torch.cuda.") if is_gpu else tensor.type()

    def translate(self, func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Send to the CPU whatever is meant for the device that the model was told of."""
        if func is torch.device:
            if any(item is self._unseen for item in args):
                self._ask(Question.DEVICE_TYPE)
            return args, kwargs
        if func is Tensor.to:
            args = tuple(map(self._real, args))
        elif any(item is self._unseen for item in args):
            args = tuple(_CPU if item is self._unseen else item for item in args)
        if "device" in kwargs:
            kwargs = kwargs | {"device": self._real(kwargs["device"])}
        return args, kwargs

    def check_answered(self) -> None:
        if self.questions and self._shown is None:
            raise TypeNeeded

    @contextlib.contextmanager
    def showing(self) -> Iterator[None]:
        def wrap_read(read: Callable[[Tensor], torch.device]) -> Any:
            def device(caller: FrameType, tensor: Tensor) -> Any:
                # A Transformers model's `device` reads that of a parameter on its caller's behalf.
                while caller.f_back and "Mixin.device" in caller.f_code.co_qualname:
                    caller = caller.f_back
                if not is_users(caller) or read(tensor) != _CPU:
                    return read(tensor)
                self.was_read = True
                return self._unseen if self._shown is None else self._device

            return device

        def wrap_init(init: Callable[..., None]) -> Any:
            def remember(
                region: Any,
                device_type: str,
                dtype: Any = None,
                enabled: bool = True,
                *args: Any,
                **kwargs: Any,
            ) -> None:
                init(region, device_type, dtype, enabled, *args, **kwargs)
                if device_type == "cuda":
                    self._is_enabled[region] = enabled

            return remember

        def wrap_query(query: Callable[..., bool]) -> Any:
            def is_enabled(caller: FrameType, device_type: str = "cuda") -> bool:
                if not is_users(caller) or device_type not in autocast.DEVICE_TYPES:
                    return query(device_type)
                return query("cpu") and self._ask(Question.DEVICE_TYPE) == device_type

            return is_enabled

        def enter(region: Any) -> Any:
            self._enter(region, sys._getframe(1))
            return region

        with (
            autocast.turned_off(),
            autocast.Autocast(self.outer_autocast, *self._autocast_on),
            patches.device_reads(wrap_read),
            patches.autocast_queries(wrap_query),
            patches.autocast_regions(wrap_init, enter, lambda *_: self._regions.pop().close()),
        ):
            yield

    def _ask(self, question: Question) -> str | None:
        self.questions.add(question)
        self.check_answered()
        return self._shown

    def _real(self, item: Any) -> Any:
        if item is self._unseen:
            return _CPU
        is_gpu = isinstance(item, str | torch.device) and str(item).startswith("cuda")
        return _CPU if is_gpu and self._ask(Question.DEVICE_TYPE) == "cuda" else item

    def _enter(self, region: Any, caller: FrameType) -> None:
        device_type, dtype, is_enabled = internals.autocast_settings(region)
        if device_type == "cuda" and not is_enabled:
            is_known = region in self._is_enabled or torch.cuda.is_available()
            is_enabled = self._is_enabled.get(region, False) if is_known else _as_written(caller)
        state = dtype_name(dtype) if is_enabled else ""
        applies = False
        if device_type in autocast.DEVICE_TYPES and state != autocast.state_on("cpu"):
            if device_type == "cuda":
                applies = self._ask(Question.DEVICE_TYPE) == "cuda"
            else:
                applies = not _is_users_region(caller) or self._ask(Question.CPU_AUTOCAST) == "cpu"
        self._regions.append(contextlib.ExitStack())
        if applies:
            self._regions[-1].enter_context(autocast.Autocast(state, *self._autocast_on))


def _decorated(caller: FrameType) -> Any:
    """Return the function that a region decorates, or None if it is a `with` statement."""
    return caller.f_locals.get("func") if is_machinery(caller.f_code.co_filename) else None


def _as_written(caller: FrameType) -> bool:
    while caller.f_back and caller.f_code.co_name == "__enter__":  # of a subclass
        caller = caller.f_back
    return is_enabled_in_source(_decorated(caller))


def _is_users_region(caller: FrameType) -> bool:
    """A decorator's region belongs to the author of its function."""
    while caller.f_back and is_machinery(caller.f_code.co_filename):
        if function := _decorated(caller):
            return not getattr(function, "__module__", "").startswith(("transformers.", "torch."))
        if caller.f_code.co_name != "__enter__":
            break
        caller = caller.f_back
    return is_users(caller)


class _UnseenDevice(str):
    """Stands for a tensor's device. torch takes it as the string "cpu", and any other use tells."""

    _on_use: Callable[[], None]

    def __new__(cls, on_use: Callable[[], None]) -> "_UnseenDevice":
        device = super().__new__(cls, "cpu")
        device._on_use = on_use
        return device

    def __getattribute__(self, name: str) -> Any:
        if name not in ("type", "index", "__class__"):
            return super().__getattribute__(name)
        self._on_use()
        return getattr(_CPU, name)

    def __eq__(self, other: object) -> bool:
        if other is not self:
            self._on_use()
        return other is self or other == _CPU

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        self._on_use()
        return hash(_CPU)

    def __str__(self) -> str:
        self._on_use()
        return "cpu"

    __repr__ = __enter__ = __str__

    def __format__(self, specification: str) -> str:
        return format(str(self), specification)

    def __exit__(self, *details: object) -> None:
        pass
