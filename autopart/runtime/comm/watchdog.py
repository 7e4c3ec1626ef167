"""Finding the first cause of a failure, and ending a rank that would otherwise hang.

Each rank records what it is doing in the process group's store. A rank that loses touch asks all
to answer there (a roll call). One that does not is dead, and one that waits for nobody is stuck.
"""

import atexit
import contextlib
import math
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from autopart.errors import RankError
from autopart.process.termination import before_termination

_POLL = 0.25
_ROLL_CALL = 3.0
_GRACE = 5.0  # for a rank to raise by itself, once another has failed
_WAITING = -1.0
_AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"  # set by torchrun: whether it holds the store


def _started(work: Callable[[], object]) -> threading.Thread:
    def run() -> None:
        with contextlib.suppress(RuntimeError):  # the store has gone
            work()

    (thread := threading.Thread(target=run, daemon=True)).start()
    return thread


class Watchdog:
    """Watches one rank from background threads, until `stop`."""

    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        self.cause = ""  # the first failure, once this rank has raised it
        self.waiting_since: float | None = None
        self._device_waiting_since: float | None = None
        self._device_waits: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._follower: threading.Thread | None = None
        self._store, self._own_store = store, store.clone()
        self._rank, self._size, self._timeout, self._process = rank, size, timeout, os.getpid()
        self._heard, self._rank_0_doing, self._was_called = "", "starting", False
        self._stopped = threading.Event()
        self.note("starting")
        # Two, since a call to the store never returns once its host is out of reach.
        self._listener = _started(self._listen)
        _started(self._guard)
        atexit.register(self.stop)
        # A launcher ends the survivors with this signal, often before they have noticed anything.
        self._signal_scope = contextlib.ExitStack()
        if _AGENT_STORE in os.environ:
            self._signal_scope.enter_context(before_termination(self._on_termination))

    def note(self, doing: str, is_timed: bool = False) -> None:
        self._doing, self._since, self._is_timed = doing, time.monotonic(), is_timed
        # This waits for no reply, but it would for a `declare` that has got none.
        if not self._stopped.is_set():
            with contextlib.suppress(RuntimeError):
                self._store.set(f"doing/{self._rank}", doing)

    def follow(self, wait: Callable[[], object]) -> None:
        """Count this rank as waiting until `wait` has returned, which another thread calls.

        It is for a GPU's stream. The host blocks on that wherever it next reads a value, allocates
        or has queued too much, perhaps long after the step has returned.
        """
        self._device_waits.put(wait)
        self._follower = self._follower or _started(self._follow)

    def _follow(self) -> None:
        while wait := self._device_waits.get():
            self._device_waiting_since = time.monotonic()
            try:
                wait()
            finally:
                self._device_waiting_since = None

    def stop(self) -> None:
        may_hold_store = self._rank == 0 and os.environ.get(_AGENT_STORE) != "True"
        if may_hold_store and self._size > 1 and not (self.cause or self._stopped.is_set()):
            # torch prints a stack trace on a rank that asks a store which has gone.
            with contextlib.suppress(RuntimeError):
                self._store.set("leaving", "")
                time.sleep(2 * _POLL)
        self._stopped.set()
        atexit.unregister(self.stop)
        self._signal_scope.close()
        self._device_waits.put(None)
        for thread in (self._listener, self._follower):
            if thread and thread is not threading.current_thread():
                thread.join(1.0)

    def report(self, cause: str) -> None:
        """Show why this rank ends, where it cannot raise."""
        print(f"Error on rank {self._rank}: {cause}", file=sys.stderr, flush=True)

    def declare(self, cause: str) -> None:
        """Tell the other ranks, unless one has failed first."""
        self.cause = self.cause or cause
        self.stop()
        _started(lambda: self._store.compare_set("cause", "", cause)).join(1.0)

    def explain(self, symptom: str) -> str:
        """Return the first cause of a transfer that failed."""
        if not self.cause:
            own = f"Rank {self._rank} lost touch with the others {self._doing}: {symptom}"
            self.declare(self._inquire() or own)
        return self.cause

    def raise_others_failure(self) -> None:
        """Raise if another rank has failed. FSDP and DTensor then raise only their own symptom."""
        if cause := self.cause or self._inquire():
            self.declare(cause)
            raise RankError(cause) from None

    def _inquire(self) -> str:
        found: list[str] = []
        _started(lambda: found.append(self._call_roll())).join(2 * _ROLL_CALL)
        return found[0] if found else self._without_store()

    def _call_roll(self) -> str:
        store, ranks = self._own_store, range(self._size)
        try:
            store.set("roll call", "")
            self._answer()
            deadline = time.monotonic() + _ROLL_CALL
            while time.monotonic() < deadline and not store.check(["cause"]):
                if store.check([f"answer/{rank}" for rank in ranks]):
                    break
                time.sleep(_POLL / 5)
            if not store.check(["cause"]) and (culprit := self._culprit()):
                store.compare_set("cause", "", culprit)
            return self._read("cause")
        except RuntimeError:
            return self._without_store()

    def _culprit(self) -> str:
        answers = [self._read(f"answer/{rank}") for rank in range(self._size)]
        if "" in answers:
            rank = answers.index("")
            doing = self._read(f"doing/{rank}") or "starting"
            return f"Rank {rank} has died, frozen or been cut off. It was last seen {doing}."
        seconds, rank = max((float(answer), rank) for rank, answer in enumerate(answers))
        if seconds < self._timeout / 2:
            return ""
        return (
            f"Rank {rank} has been stuck for {seconds:.0f} s {self._read(f'doing/{rank}')}. "
            f"If that is only slow, raise the time-out from {self._timeout:g} s."
        )

    def _without_store(self) -> str:
        return f"Rank 0 has died, frozen or been cut off. It was last seen {self._rank_0_doing}."

    def _read(self, key: str) -> str:
        return self._own_store.get(key).decode() if self._own_store.check([key]) else ""

    def _answer(self) -> None:
        is_waiting = self.waiting_since or self._device_waiting_since
        seconds = _WAITING if is_waiting else time.monotonic() - self._since
        self._own_store.set(f"answer/{self._rank}", str(seconds))

    def _listen(self) -> None:
        try:
            while not self._heard and not self._stopped.wait(_POLL) and dist.is_initialized():
                self._rank_0_doing = self._read("doing/0") or "starting"
                if self._own_store.check(["roll call"]):
                    self._was_called = True
                    self._answer()
                self._heard = self._read("cause")
                if self._own_store.check(["leaving"]):
                    return
        except RuntimeError:
            # Otherwise rank 0 may simply have finished, and a transfer will tell if not.
            if self._was_called or self._is_timed:
                self._heard = self._without_store()

    def _guard(self) -> None:
        cause = ""
        while not cause and not self._stopped.wait(_POLL) and dist.is_initialized():
            cause = self._heard
            # On NCCL a wait does not raise, and a stuck rank may have nobody waiting for it.
            since = self.waiting_since or (self._since if self._is_timed else math.inf)
            since = min(since, self._device_waiting_since or math.inf)
            if time.monotonic() - since > self._timeout + _GRACE:
                cause = cause or self._inquire() or f"Rank {self._rank} timed out {self._doing}."
        if cause and not self._stopped.wait(_GRACE):
            self.report(cause)
            os._exit(1)

    def _on_termination(self) -> None:
        is_own_process = os.getpid() == self._process  # and not a data loader's worker
        if is_own_process and dist.is_initialized() and (cause := self._inquire()):
            self.report(cause)
