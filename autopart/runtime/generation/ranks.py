"""Running a session on a pipeline's ranks: one leads, and all get its result or its mistake."""

import dataclasses
import functools
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from autopart.errors import AutopartError, InputError, RankError, first_line
from autopart.ir.mesh import Mesh
from autopart.runtime.comm.collectives import gather
from autopart.runtime.comm.transport import Transport
from autopart.runtime.engine.action_timer import Timeline
from autopart.runtime.generation.batching import Batcher
from autopart.runtime.generation.driver import Driver, StageError, follow
from autopart.runtime.generation.engine import Engine
from autopart.runtime.generation.limits import Limits
from autopart.runtime.generation.messages import Message, Wire
from autopart.runtime.generation.progress import Progress
from autopart.runtime.generation.session import FINISHED, Notify, Session, on_device
from autopart.runtime.generation.stages import Passes


class Outcome(NamedTuple):
    result: Any
    has_drawn: bool


@dataclasses.dataclass(frozen=True)
class CachedRanks:
    """The passes on this rank. Each replica has a driver of its own."""

    passes: Passes
    limits: Limits
    transport: Transport
    mesh: Mesh
    timeline: Callable[[], Timeline | None]  # where the stages' times are recorded, if anywhere

    def run(
        self, work: Callable[[Session], Any], model: Callable[[], Any], listen: Notify, seed: int
    ) -> Outcome:
        """Call `work` on the driver. `listen` gets its events on this rank."""
        transport, mesh = self.transport, self.mesh
        replica, pp_rank, _ = mesh.coordinates(transport.rank)
        ranks = [mesh.rank(replica, each, 0) for each in range(mesh.pp_size)]
        leader = ranks[self.passes.driver]
        wire = Wire(transport, leader, [rank for rank in ranks if rank != leader])
        engine = Engine(self.passes, {pp_rank: transport.device}, transport, ranks, self.timeline())

        def on_message(message: Message) -> None:
            for event in message.events:
                listen(*event)
            if message.shares_answers:
                gather(transport, None)

        try:
            if transport.rank == leader:
                outcome = self._lead(Driver(self.passes, engine, wire), work, model, listen, seed)
            else:
                outcome = follow(engine, wire, on_message)
        except BaseException as raised:
            error = (raised.__cause__ or raised) if isinstance(raised, StageError) else raised
            if not isinstance(error, RankError):
                error.add_note(f"On rank {transport.rank}, {engine.doing}.")
                cause = f"{type(error).__name__} {engine.doing}: {first_line(error)}"
                transport.fail(f"Rank {transport.rank} raised {cause}")
            raise error from error.__cause__
        finally:
            transport.note("between calls")
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _lead(
        self,
        driver: Driver,
        work: Callable[[Session], Any],
        model: Callable[[], Any],
        listen: Notify,
        seed: int,
    ) -> Outcome | Exception:
        def notify(event: str, item: Any) -> None:
            listen(event, item)
            driver.events.append((event, item))

        complete = functools.partial(self._complete, driver, notify)
        try:
            session = Session(model(), self.transport.device, complete, notify, seed)
            result = work(session)
        except (StageError, RankError):
            raise
        except Exception as mistake:
            driver.announce(is_last=True, outcome=_portable(mistake))
            return mistake
        on_host = on_device(result, torch.device("cpu"))
        driver.announce(is_last=True, outcome=Outcome(on_host, session.has_drawn))
        return Outcome(result, session.has_drawn)

    def _complete(
        self, driver: Driver, notify: Notify, prompts: Sequence[Progress], may_share: bool
    ) -> None:
        count = self.mesh.replicas if may_share else 1
        if count < self.mesh.replicas and prompts[0].search.is_timed:
            raise InputError("Here each replica would stop at its own max_time. Leave that out.")
        replica = self.mesh.coordinates(self.transport.rank).replica % count

        def on_finished(more: int) -> None:
            if more:
                notify(FINISHED, more * count)

        own = prompts[replica::count]
        mistake: Exception | None = None
        try:
            if own:
                Batcher(driver, self.limits, own).run(on_finished)
        except (StageError, RankError):
            raise
        except Exception as error:
            if count == 1:
                raise
            own, mistake = [], error  # the other replicas must hear of it first
        if count > 1:
            driver.announce(shares_answers=True)
            answers = [each.search.answers[each.number] for each in own]
            told = mistake and pickle.dumps(_portable(mistake)).hex()
            shares = list(filter(None, gather(self.transport, [answers, told])))
            for told in (share[1] for share in shares if share[1]):
                raise mistake or pickle.loads(bytes.fromhex(told))
            for at, (answers, _) in enumerate(shares):
                for each, answer in zip(prompts[at::count], answers, strict=True):
                    each.search.answers[each.number] = answer


def _portable(error: Exception) -> Exception:
    """Return an exception that the other ranks can raise too."""
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return AutopartError(f"{type(error).__name__}: {error}")
