"""Reusing a stored profile or plan, after checking that it suits the model and the options."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import TYPE_CHECKING

from autopart.api.options import Devices
from autopart.api.reading import read_profile
from autopart.errors import AutopartError
from autopart.ir.divisions import is_slice_path
from autopart.ir.files import StrPath
from autopart.ir.plan import Plan, UncheckedPlan
from autopart.ir.profile import Origin, Profile
from autopart.ir.sizes import BATCH, SEQ
from autopart.solve import PlanOptions, stored
from autopart.solve.explain.shortfall import check_fits

if TYPE_CHECKING:
    from autopart.frontend.sources import Original


class EarlierWork:
    """The profile and the plan that `partition` is given. Either or both may be absent."""

    def __init__(self, profile: Profile | StrPath | None, plan: Plan | StrPath | None) -> None:
        self._profile = None if profile is None else read_profile(profile)
        self.unchecked_plan: UncheckedPlan | None = plan if isinstance(plan, Plan) else None
        if isinstance(plan, str | os.PathLike):
            self.unchecked_plan = stored.read_unchecked(Path(plan))
            self._profile = self._profile or stored.own_profile(self.unchecked_plan, Path(plan))
        self.plan: Plan | None = None  # the same, once `check_options` has accepted it
        made = self.unchecked_plan or self._profile
        self.autocast = made.autocast if made else ""
        generation = made.generation if made else None
        self.generates = generation is not None
        self.new_tokens = generation.new_tokens if generation else None
        self.seq = made.sizes.get(SEQ) if made else None
        self.profiled_rows = (made.profiled_rows or made.sizes.get(BATCH)) if made else None
        self.defaults = self._profile if plan is None else None  # whose options a new plan gets
        self.origin: Origin | None = self._profile.origin if self._profile else None

    def check_options(
        self, devices: int | None, hardware: Devices, planning: PlanOptions, autocast: str
    ) -> None:
        if self.unchecked_plan:
            _check_nothing_to_solve(self.unchecked_plan, devices, hardware, planning)
            self.plan = stored.checked(self.unchecked_plan, self._profile, "The plan")
            check_fits(self.plan)
        for given in self._given():
            _check_autocast(given, autocast)

    def check_model(self, original: Original) -> None:
        for given in self._given():
            _check_outline(given, original)

    def profile_for(self, fingerprint: str) -> Profile | None:
        """Return the profile for the graph with this fingerprint, or None if one must be made."""
        for given in self._given():
            if given.graph != fingerprint:
                raise _of_another(given)
        return self._profile

    def _given(self) -> list[Profile | Plan]:
        return [given for given in (self._profile, self.plan) if given]


def _check_nothing_to_solve(
    plan: UncheckedPlan, devices: int | None, hardware: Devices, planning: PlanOptions
) -> None:
    if devices not in (None, len(plan.cluster.devices)):
        raise AutopartError(
            f"That plan is for {len(plan.cluster.devices)} devices, not {devices}. Leave out -n."
        )
    plain = PlanOptions(
        inference=planning.inference,
        target=planning.target and plan.target,
        autocast=planning.autocast and plan.autocast,
        compile=planning.compile and plan.compiled,
        generate=planning.generate and bool(plan.generation),
        max_new_tokens=planning.max_new_tokens if planning.generate and plan.generation else None,
    )
    if planning != plain or dataclasses.replace(hardware, hardware="") != Devices():
        raise AutopartError(
            "A given plan is used as it is. Leave out the options for the solver and the devices."
        )


def _check_autocast(given: Profile | Plan, autocast: str) -> None:
    if given.autocast != autocast:
        made = f"with --autocast {given.autocast}" if given.autocast else "without --autocast"
        raise AutopartError(
            f"That {given.FORMAT} was made {made}. Make it again with --autocast {autocast}."
        )


def _check_outline(given: Profile | Plan, original: Original) -> None:
    """Compare what can be known without capturing the model."""
    source, model = original.source, original.model
    if isinstance(given, Profile):
        shapes = {
            name: tuple(p.shape) for name, p in model.named_parameters(remove_duplicate=False)
        }
        stored = {w.name: w.shape for w in given.weights.values() if w.is_parameter}
        is_alike = stored.items() <= shapes.items() and len(stored) == len(list(model.parameters()))
    else:
        paths = dict(model.named_modules(remove_duplicate=False))
        is_alike = all(
            stage.start.module in paths or is_slice_path(stage.start.module)
            for stage in given.stages
        )
    if source.task and not original.has_given_batch:
        asked = {BATCH: source.microbatch_size, "seq": source.seq_len, "target": source.target_len}
        sizes = given.sizes | ({BATCH: given.profiled_rows} if given.profiled_rows else {})
        is_alike &= all(sizes.get(name, size) == size for name, size in asked.items() if size)
    if not is_alike:
        raise _of_another(given)


def _of_another(given: Profile | Plan) -> AutopartError:
    sizes = ", ".join(f"{name} {size}" for name, size in given.sizes.items())
    return AutopartError(
        f"That {given.FORMAT} is of another model or workload: {given.model}, {sizes}, "
        f"{given.dtype}. Give the same model and options as it was made with, or make it again."
    )
