"""`Pipeline`'s `save`, `restore` and `save_pretrained`. All ranks call each at once."""

import itertools
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from autopart.errors import FileError, InputError
from autopart.frontend.checkpoints import ADAPTER_FILE, Checkpoint, read_tensor
from autopart.frontend.lora import ADAPTER_CONFIG
from autopart.ir import files, json_extras
from autopart.ir.checkpoint import CHECKPOINT_FILE, STATE_FOLDER, OptimizerState, Saved
from autopart.ops.dtypes import dtype_named
from autopart.runtime.checkpoint.gathering import Held, for_writing
from autopart.runtime.checkpoint.optimizer_state import NamedOptimizer, merged
from autopart.runtime.checkpoint.shards import make_shared_folder, write_shards
from autopart.runtime.comm.collectives import on_all, on_first
from autopart.runtime.loading.bundle import Bundle
from autopart.runtime.loading.slices import local_of
from autopart.runtime.rank_state import RankState, StaleState


def save(pipe: RankState, path: Path, optimizer: torch.optim.Optimizer | None, extra: Any) -> None:
    transport, state, of_optimizer = pipe.transport, pipe.bundle.interface.state, dict[str, Held]()
    others = {f"random:{pipe.rank}": torch.get_rng_state()}
    if pipe.device.type == "cuda":
        others[f"random:{pipe.rank}:cuda"] = torch.cuda.get_rng_state(pipe.device)

    def describe() -> dict[str, Any] | None:
        files.check_replaceable(Saved, path / CHECKPOINT_FILE)
        json_extras.to_json(extra)
        if optimizer is None:
            return None
        described, tensors = NamedOptimizer(optimizer, pipe).to_stored()
        of_optimizer.update(tensors)
        return described

    parts = [part for part in on_all(transport, "preparing to save", describe) if part]
    scaling: dict[str, float] = {}
    if pipe.precision and pipe.precision.is_scaled:
        scaling = {"loss_scale": pipe.loss_scale, "clean_steps": pipe.precision.clean_steps}
    if optimizer is not None and (stale := pipe.stale):
        stale.forget_edited()
        scaling["stale_loss_scale"] = stale.loss_scale
        older = ((v, stale.weights[t]) for v, t in pipe.tensors.items() if t in stale.weights)
        of_optimizer |= {f"{state[value].name}:stale": Held(value, own) for value, own in older}
    described = merged(parts, **scaling) if parts else None
    name = on_first(transport, "preparing to save", lambda: f"state-{uuid.uuid4().hex[:12]}")

    def commit() -> None:
        saved = Saved(pipe.plan.model, name, transport.size, described, json_extras.to_json(extra))
        files.write(saved, path / CHECKPOINT_FILE)
        for old in path.iterdir():
            if STATE_FOLDER.fullmatch(old.name) and old.name != name:
                shutil.rmtree(old, ignore_errors=True)

    try:
        make_shared_folder(transport, path / name)
        weights = (
            (state[v].name, tensor) for v, tensor in whole_tensors(pipe, _saved_values(pipe))
        )
        write_shards(transport, path / name, "model", weights)
        training = itertools.chain(others.items(), for_writing(pipe, of_optimizer))
        write_shards(transport, path / name, "training", training)
    except FileError:
        shutil.rmtree(path / name, ignore_errors=True)
        raise
    on_first(transport, "finishing the save", commit)


def whole_tensors(pipe: RankState, values: Iterable[int]) -> Iterator[tuple[int, Tensor]]:
    """Yield each of these tensors on one rank, as the model has it."""
    state = pipe.bundle.interface.state
    held = {
        str(value): Held(value, pipe.tensors[value]) for value in values if value in pipe.tensors
    }
    for key, tensor in for_writing(pipe, held):
        yield int(key), tensor.detach().to(dtype_named(state[int(key)].dtype))


def _saved_values(pipe: RankState) -> list[int]:
    written = pipe.bundle.manifest.written
    return [v for v, t in pipe.bundle.interface.state.items() if t.in_checkpoint or v in written]


def restore(pipe: RankState, path: Path, optimizer: torch.optim.Optimizer | None) -> Any:
    """Read a checkpoint. Nothing is changed until every rank has found all that it needs."""
    loaders: list[Callable[[], None]] = []

    def prepare() -> Any:
        saved = files.read(Saved, path / CHECKPOINT_FILE)
        others = Checkpoint(path / saved.folder / "training.safetensors.index.json")
        loaders.append(_weights_loader(pipe, Checkpoint(path / saved.folder), saved))
        if optimizer is not None:
            if saved.optimizer is None:
                raise InputError(f"{path} was saved without an optimizer. Restore it without one.")
            loaders.append(NamedOptimizer(optimizer, pipe).loader(saved.optimizer, others))
        loaders.append(_stale_loader(pipe, others, saved.optimizer if optimizer else None))
        loaders.append(_random_loader(pipe, others, f"random:{pipe.rank % saved.ranks}"))
        return saved.extra if pipe.rank == 0 else None

    extra = on_all(pipe.transport, f"reading {path}", prepare)[0]
    with torch.no_grad():
        on_all(pipe.transport, f"restoring {path}", lambda: [load() for load in loaders])
    return json_extras.from_json(extra)


def _weights_loader(pipe: RankState, stored: Checkpoint, saved: Saved) -> Callable[[], None]:
    state = pipe.bundle.interface.state
    for stray in sorted(set(stored) - set(pipe.bundle.interface.paths)):
        raise FileError(f"The checkpoint is of {saved.model}, and this model has no {stray}.")
    found = {v: read_tensor(stored, state[v], "") for v in _saved_values(pipe) if v in pipe.tensors}

    def load() -> None:
        for value in list(found):
            local_of(pipe.tensors[value]).copy_(
                pipe.slices.take(value, pipe.rank, found.pop(value))
            )
        if mixed := pipe.precision:
            for weight, master in mixed.masters.items():
                master.copy_(weight)
            if mixed.is_scaled and saved.optimizer and saved.optimizer.loss_scale:
                pipe.loss_scale = saved.optimizer.loss_scale
                mixed.clean_steps = saved.optimizer.clean_steps

    return load


def _stale_loader(
    pipe: RankState, stored: Mapping[str, Tensor], saved: OptimizerState | None
) -> Callable[[], None]:
    def load() -> None:
        pipe.stale = None
        if pipe.plan.staleness and saved and saved.stale_loss_scale:
            state = pipe.bundle.interface.state
            keys = ((each, f"{state[value].name}:stale") for value, each in pipe.tensors.items())
            older = {w: torch.empty_like(w).copy_(stored[key]) for w, key in keys if key in stored}
            pipe.stale = StaleState.of(
                pipe, older, saved.stale_loss_scale if saved.loss_scale else pipe.loss_scale
            )

    return load


def _random_loader(pipe: RankState, stored: Mapping[str, Tensor], key: str) -> Callable[[], None]:
    if key not in stored:
        raise FileError("The checkpoint is damaged: it holds no random state.")
    on_cpu = stored[key].clone()

    def load() -> None:
        torch.set_rng_state(on_cpu)
        if pipe.device.type == "cuda" and f"{key}:cuda" in stored:
            torch.cuda.set_rng_state(stored[f"{key}:cuda"].clone(), pipe.device)

    return load


def save_pretrained(pipe: RankState, path: Path) -> None:
    recorded, state = pipe.bundle.manifest.pretrained, pipe.bundle.interface.state
    make_shared_folder(pipe.transport, path)
    if recorded and recorded.adapter_config:
        _save_adapter(pipe, path, recorded.adapter_names)
        _write_configs(pipe, path, {ADAPTER_CONFIG: recorded.adapter_config})
        return
    whole = whole_tensors(pipe, (value for value in state if state[value].in_checkpoint))
    stored = (in_stored_form(pipe.bundle, state[value].names, own) for value, own in whole)
    write_model(pipe, path, itertools.chain.from_iterable(stored))


def write_model(pipe: RankState, path: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    write_shards(pipe.transport, path, "model", tensors)
    if recorded := pipe.bundle.manifest.pretrained:
        configs = {
            "config.json": recorded.config,
            "generation_config.json": recorded.generation_config,
        }
        _write_configs(pipe, path, configs)


def _write_configs(pipe: RankState, path: Path, configs: Mapping[str, Any]) -> None:
    def write() -> None:
        for name, config in configs.items():
            if config:
                files.write_json(config, path / name)

    on_first(pipe.transport, f"writing to {path}", write)


def in_stored_form(
    bundle: Bundle, names: Sequence[str], tensor: Tensor
) -> Iterator[tuple[str, Tensor]]:
    """Yield what a checkpoint holds for a tensor that has these names in the model."""
    recorded = bundle.manifest.pretrained
    if recorded is None:
        # `load_state_dict` wants a tied tensor under each of its names.
        yield from ((name, tensor) for name in names)
    elif names[0] in recorded.converted and bundle.skeleton:
        from autopart.frontend.conversions import as_stored

        yield from as_stored(bundle.skeleton, names[0], tensor.cpu()).items()
    else:
        untied = [name for name in names if name not in recorded.tied] or names[:1]
        yield from ((recorded.renamed.get(name, name), tensor) for name in untied)


def check_adapter_covers(bundle: Bundle) -> None:
    """Refuse a PEFT model that trains a weight which its saved adapter would lack."""
    recorded = bundle.manifest.pretrained
    if recorded is None or not recorded.adapter_config:
        return
    for tensor in bundle.interface.state.values():
        if tensor.trainable and not recorded.adapter_names.keys() & tensor.names:
            raise InputError(
                f"{tensor.name} is trained but is no part of the adapter, so it would be lost. "
                "List its module in `modules_to_save`, or freeze it."
            )


def _save_adapter(pipe: RankState, path: Path, names: Mapping[str, str]) -> None:
    """Write shards, which rank 0 then joins. PEFT reads one file, and an adapter is small."""
    state = pipe.bundle.interface.state
    check_adapter_covers(pipe.bundle)
    adapted = whole_tensors(pipe, (value for value in state if names.keys() & state[value].names))
    own = ((names[n], tensor) for v, tensor in adapted for n in state[v].names if n in names)
    scratch = path / ".adapter-shards"
    make_shared_folder(pipe.transport, scratch)
    write_shards(pipe.transport, scratch, "model", own)

    def join() -> None:
        tensors = {name: tensor.clone() for name, tensor in Checkpoint(scratch).items()}
        save_file(tensors, scratch / ADAPTER_FILE, {"format": "pt"})
        shutil.copymode(scratch / "model.safetensors.index.json", scratch / ADAPTER_FILE)
        (scratch / ADAPTER_FILE).replace(path / ADAPTER_FILE)
        shutil.rmtree(scratch)

    on_first(pipe.transport, f"writing to {path}", join)
