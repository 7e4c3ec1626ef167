"""`autopart.Pipeline`: the runtime's own, which can also capture a call that its bundle lacks."""

import functools
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from autopart.api.widening import Widening
from autopart.frontend.batches import Batch, as_call
from autopart.runtime import pipeline
from autopart.runtime.loading.bundle import Bundle

if TYPE_CHECKING:
    from autopart.runtime.generation.stages import PassBundles


class Pipeline(pipeline.Pipeline):
    """One rank's part of a pipeline. Every rank builds one, and makes the same calls on it."""

    @functools.cached_property
    def _widening(self) -> Widening:
        return Widening(self.bundle)

    def _passes(self) -> "PassBundles":
        if self.plan.generation:
            return super()._passes()
        from autopart.api.generating import passes_of_bundle

        folder = Path(tempfile.mkdtemp(prefix="autopart-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return passes_of_bundle(self.bundle, self.device.type, folder / "bundle")

    def _bundle_for(self, batches: Sequence[Batch]) -> Bundle:
        def warn(message: str) -> None:
            self._warn_once(message, message)

        found = (self._widening.bundle_for(*as_call(b), self.training, warn) for b in batches)
        return next((bundle for bundle in found if bundle is not self.bundle), self.bundle)
