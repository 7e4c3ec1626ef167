"""Calling an original model on a batch, and finding its loss."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from autopart.errors import CaptureError, InputError
from autopart.frontend.batches import Batch, as_call, by_name

LossFunction = Callable[..., Tensor]
_EXTRA_POSITIONALS = 16
_LABELS = ("labels", "label", "targets", "target", "start_positions", "end_positions")


class ModelWithLoss:
    """A model, with the loss function that may go with it."""

    def __init__(self, model: nn.Module, loss_fn: LossFunction | None, example: Batch) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
        self.model, self.loss_fn = model, loss_fn
        formals = inspect.signature(model.forward).parameters.values()
        kinds = {formal.kind for formal in formals}
        self._named = {
            f.name: f for f in formals if f.kind not in (f.VAR_POSITIONAL, f.VAR_KEYWORD)
        }
        self._takes_more_args = inspect.Parameter.VAR_POSITIONAL in kinds
        self._takes_more_kwargs = inspect.Parameter.VAR_KEYWORD in kinds
        self._positional = [name for name, f in self._named.items() if f.kind != f.KEYWORD_ONLY]
        self._given_by_position = not isinstance(example, Mapping)
        extra = _EXTRA_POSITIONALS if self._takes_more_args or loss_fn else 0
        start = self.named_positional = len(self._positional)
        self.positional = (*self._positional, *(f"arg{start + i}" for i in range(extra)))

        self.defaults = {
            name: repr(formal.default)
            for name, formal in self._named.items()
            if isinstance(formal.default, bool | int | float | str | None)
        }
        # A key-value cache is no tensor, and of no use in one pass over whole sequences.
        self._implied = {"use_cache": False} if self._is_transformers("use_cache") else {}
        if self._is_transformers("return_dict") and getattr(self.config, "return_dict", False):
            self.defaults["return_dict"] = "True"
        self.defaults |= {name: repr(value) for name, value in self._implied.items()}

    @property
    def caches(self) -> bool:
        """Whether the original keeps a key-value cache in a call that does not turn that off."""
        parts = _with_parts(self.config) if self._implied else ()
        return any(getattr(config, "use_cache", False) for config in parts)

    @property
    def config(self) -> Any:
        return getattr(self.model, "config", None)

    def _is_transformers(self, option: str) -> bool:
        """Say whether this is a Transformers model whose call takes an option of its config."""
        accepted = option in self._named or self._takes_more_kwargs
        if not accepted or not hasattr(self.config, "model_type"):
            return False
        return any(hasattr(config, option) for config in _with_parts(self.config))

    def named(self, batch: Batch) -> dict[str, Any]:
        named = by_name(*as_call(batch), self.positional)
        unknown = [name for name in named if not self.reaches_model(name)]
        if unknown and not self.loss_fn:
            raise InputError(
                f"The model's forward has no argument {unknown[0]!r}. "
                f"It takes {', '.join(self._named)}."
            )
        return named

    def reaches_model(self, name: str) -> bool:
        """Say whether an input goes to the model, and not to the loss function alone."""
        if name in self._named:
            return True
        return self._takes_more_args if name in self.positional else self._takes_more_kwargs

    def is_optional_label(self, name: str) -> bool:
        return (
            name in _LABELS
            and self.defaults.get(name, "None") == "None"
            and (name in self.defaults or name not in self._named)
        )

    def call(self, named: Mapping[str, Any]) -> tuple[Any, Tensor | None]:
        """Return the model's output and its loss, if it has one."""
        output = self.output(named)
        return output, self._loss(output, named)

    def output(self, named: Mapping[str, Any]) -> Any:
        kwargs = {name: value for name, value in named.items() if self.reaches_model(name)}
        args = []
        for name in self.positional:
            formal = self._named.get(name)
            by_position = (
                self._given_by_position or not formal or formal.kind == formal.POSITIONAL_ONLY
            )
            if name not in kwargs or not by_position:
                break
            args.append(kwargs.pop(name))
        if not any(name in named for name in self._implied):
            kwargs |= self._implied
        return self.model(*args, **kwargs)

    def _loss(self, output: Any, named: Mapping[str, Any]) -> Tensor | None:
        if self.loss_fn is None:
            loss = (
                output.get("loss")
                if isinstance(output, Mapping)
                else getattr(output, "loss", output)
            )
            is_scalar = isinstance(loss, Tensor) and loss.dim() == 0 and loss.is_floating_point()
            return loss if is_scalar else None
        batch = tuple(named.values()) if self._given_by_position else dict(named)
        function = self.loss_fn.forward if isinstance(self.loss_fn, nn.Module) else self.loss_fn
        takes_batch = (
            not inspect.isbuiltin(function) and len(inspect.signature(function).parameters) > 1
        )
        loss = self.loss_fn(output, batch) if takes_batch else self.loss_fn(output)
        if not isinstance(loss, Tensor) or loss.dim() != 0:
            raise CaptureError("loss_fn(output, batch) must return a tensor with no dimensions.")
        return loss

    def without_loss(self) -> "ModelWithLoss":
        return ModelWithLoss(self.model, None, () if self._given_by_position else {})


def _with_parts(config: Any) -> Iterator[Any]:
    """Yield a config and those inside it, such as a vision-language model's `text_config`."""
    yield config
    for part in vars(config).values():
        if hasattr(part, "model_type") and part is not config:
            yield from _with_parts(part)
