"""The two sides of generation with a cache: the driver starts passes, and the others follow."""

import collections
from collections.abc import Callable
from typing import Any

from torch import Tensor

from autopart.errors import InputError
from autopart.ir.sizes import evaluate
from autopart.runtime.generation.cache import Work
from autopart.runtime.generation.engine import Engine, sizes_of
from autopart.runtime.generation.messages import Message, Wire
from autopart.runtime.generation.stages import Passes


class StageError(Exception):
    """A stage has raised its cause, so the ranks are no longer in step."""


class Driver:
    def __init__(self, passes: Passes, engine: Engine, wire: Wire | None) -> None:
        self.passes, self._engine, self._wire = passes, engine, wire
        self.events: list[tuple[str, Any]] = []  # that the next message carries
        self._ready: collections.deque[Work] = collections.deque()
        self._ticks_to_message = 0

    def submit(self, work: Work) -> None:
        stages = self.passes.prefill if work.is_prefill else self.passes.decode
        for guard in stages.variant.guards:
            if not evaluate(guard, sizes_of(work, self.passes)):
                raise InputError(
                    f"The stages hold only where {guard}, and a prompt or its answer breaks that."
                )
        self._ready.append(work)

    @property
    def is_busy(self) -> bool:
        return bool(self._ready or self._engine.ticks_to_result(None))

    def results(self) -> list[tuple[int, Tensor]]:
        """Run until some passes have ended, and return their groups and logits."""
        while not (ended := self._tick()):
            pass
        return ended

    def _tick(self) -> list[tuple[int, Tensor]]:
        work = None
        if not self._ticks_to_message:
            work = self._ready.popleft() if self._ready else None
            # Nothing new can be ready before a pass has ended.
            self._ticks_to_message = 1 if self._ready else self._engine.ticks_to_result(work)
            self._send(work=work, ticks=self._ticks_to_message)
        self._ticks_to_message -= 1
        try:
            return self._engine.tick(lambda: work)
        except Exception as error:
            raise StageError from error

    def announce(self, **fields: Any) -> None:
        """Let the passes in flight end, and then send a message that starts none."""
        self._ready.clear()
        while self.is_busy:
            self._tick()
        self._send(**fields)
        self._engine.finish_sending()
        if self._wire:
            self._wire.finish()

    def _send(self, **fields: Any) -> None:
        events, self.events = self.events, []
        if self._wire:
            self._wire.send(Message(events, **fields))


def follow(engine: Engine, wire: Wire, on_message: Callable[[Message], None]) -> Any:
    """Do this rank's part of each pass, and return the driver's outcome."""
    message, ticks_to_message = Message([]), 0

    def starting() -> Work | None:
        nonlocal message, ticks_to_message
        if ticks_to_message:
            return None
        message = wire.receive()
        ticks_to_message = message.ticks
        on_message(message)
        return message.work

    while not message.is_last:
        engine.tick(starting)
        ticks_to_message -= 1
    return message.outcome
