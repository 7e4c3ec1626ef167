"""`autopart.Pipeline`: the runtime's own, which can also capture a call that its bundle lacks."""

import functools
from collections.abc import Sequence

from autopart.api.widening import Widening
from autopart.frontend.batches import Batch, as_call
from autopart.runtime import pipeline
from autopart.runtime.loading.bundle import Bundle


class Pipeline(pipeline.Pipeline):
    """One rank's part of a pipeline. Every rank builds one, and makes the same calls on it."""

    @functools.cached_property
    def _widening(self) -> Widening:
        return Widening(self.bundle)

    def _bundle_for(self, batches: Sequence[Batch]) -> Bundle:
        def warn(message: str) -> None:
            self._warn_once(message, message)

        found = (self._widening.bundle_for(*as_call(b), self.training, warn) for b in batches)
        return next((bundle for bundle in found if bundle is not self.bundle), self.bundle)
