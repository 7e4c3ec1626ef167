"""The tables that both builders hold, and their source."""

import collections
import dataclasses
import itertools
import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jinja2

from autopart.errors import FileError
from autopart.export.request import ExportRequest
from autopart.ir import files
from autopart.ir.checkpoint import OLD_ENDINGS
from autopart.ir.interface import Input
from autopart.ir.manifest import PLAN_FILE, TOTALS_FILE, Manifest, Port, StagePorts, stage_file
from autopart.ir.sizes import Size, format_shape
from autopart.pysource.formatting import formatted, prose


@dataclasses.dataclass(frozen=True)
class _Stage:
    file: str
    class_name: str
    place: int
    takes: list[str]
    returns: list[str]
    hands_on: list[str]
    recomputes: list[str]


@dataclasses.dataclass(frozen=True)
class _Call:
    training: list[bool] = dataclasses.field(compare=False)
    inputs: tuple[Input, ...]
    constants: dict[str, str]
    flags: dict[str, bool]
    sizes: dict[str, tuple[str, int]]
    guards: tuple[str, ...]
    loss: str
    crossing: list[tuple[str, str, tuple[Size, ...], bool]]


def import_line(job: ExportRequest) -> str:
    """Return the statement that imports the builder as `split`, from this folder if it can."""
    parts = Path(os.path.relpath(job.out)).with_suffix("").parts
    if not job.out.stem.isidentifier() or job.out.suffix != ".py":
        raise FileError(f"Python cannot import {job.out.name}. Give a name like my_builder.py.")
    if job.out.stem in ("deepspeed", "torch", "safetensors"):
        raise FileError(f"{job.out.name} would hide the package of that name. Give another.")
    return f"import {'.'.join(parts) if all(map(str.isidentifier, parts)) else parts[-1]} as split"


def relayed_ports(manifest: Manifest) -> dict[int, tuple[int, int, Port]]:
    """Return the values that later stages need, and the loss, with their first and last stage."""
    losses, last = (
        {variant.loss for variant in manifest.interface.variants},
        len(manifest.stages) - 1,
    )
    return {
        port.value: (index, last if port.value in losses else max(port.readers), port)
        for index, ports in enumerate(manifest.stages)
        for port in ports.results
        if port.readers or port.value in losses
    }


def source(job: ExportRequest, template: str, title: str, usage: list[str], **extra: Any) -> str:
    manifest, plan, interface = job.manifest, job.plan, job.manifest.interface
    names, state = _value_names(manifest), interface.state
    places = collections.defaultdict(set)
    for ports, stage in zip(manifest.stages, plan.stages, strict=True):
        for value in ports.state.values():
            places[value].add(stage.device)
    recorded = manifest.pretrained
    has_totals = TOTALS_FILE in manifest.files
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("autopart.export"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"literal": ascii, "shape": format_shape}
    text = environment.get_template(template).render(
        title=f"{prose(plan.model)} in {len(plan.stages)} stages, for {title}.",
        usage=usage,
        plan=plan,
        bundle=files.relative(job.folder, job.out.resolve().parent),
        totals=has_totals and _stage(TOTALS_FILE, "Totals", 0, manifest.totals, names),
        stages=_stages(job, names),
        calls=_calls(manifest, names),
        positional=list(interface.positional),
        autocast=interface.autocast,
        defaults=interface.defaults,
        aliases=[list(tensor.names) for tensor in state.values() if len(tensor.names) > 1],
        frozen=[t.name for t in state.values() if t.kind == "parameter" and not t.trainable],
        shared={
            tensor.name: tuple(sorted(places[value]))
            for value, tensor in state.items()
            if len(places[value]) > 1 and tensor.trainable
        },
        written=[state[value].name for value in manifest.written],
        prefix=manifest.checkpoint_prefix and manifest.checkpoint_prefix + ".",
        renamed=recorded.renamed if recorded else {},
        old_endings={
            new: old
            for new, old in OLD_ENDINGS.items()
            if any(name.endswith(new) for name in interface.paths)
        },
        checksum=zlib.crc32(b"".join((job.folder / PLAN_FILE).read_bytes().split())),
        is_converted=bool(recorded and (recorded.converted or recorded.adapter_config)),
        **extra,
    )
    return formatted(text)


def _value_names(manifest: Manifest) -> dict[int, str]:
    """Stage files reuse their names, which here must tell all values apart."""
    units = (manifest.totals, *manifest.stages)
    taken = {s for ports in units for s in ports.arguments.values() if isinstance(s, str)}
    taken |= {*manifest.interface.sizes, "batch", "device"}
    names = {}
    for port in (port for ports in units for port in ports.results):
        numbered = (f"{port.name}_{number}" for number in itertools.count(2))
        names[port.value] = next(
            n for n in itertools.chain([port.name], numbered) if n not in taken
        )
        taken.add(names[port.value])
    return names


def _stage(
    file: str,
    class_name: str,
    place: int,
    ports: StagePorts,
    names: dict[int, str],
    hands_on: Iterable[int] = (),
    recomputes: Iterable[str] = (),
) -> _Stage:
    takes = [names[s] if isinstance(s, int) else s for s in ports.arguments.values()]
    returns = [names[port.value] for port in ports.results]
    sent = [names[value] for value in hands_on]
    return _Stage(file, class_name, place, takes, returns, sent, list(recomputes))


def _stages(job: ExportRequest, names: dict[int, str]) -> list[_Stage]:
    relayed = relayed_ports(job.manifest)
    return [
        _stage(
            stage_file(index),
            f"Stage{index}",
            stage.device,
            ports,
            names,
            (value for value, (first, last, _) in relayed.items() if first <= index < last),
            [""] if stage.recompute else stage.recomputed_blocks,
        )
        for index, (stage, ports) in enumerate(
            zip(job.plan.stages, job.manifest.stages, strict=True)
        )
    ]


def _calls(manifest: Manifest, names: dict[int, str]) -> list[_Call]:
    """Return the variants that have a loss. Two that differ only in their mode are one."""
    taken = {s for ports in (manifest.totals, *manifest.stages) for s in ports.arguments.values()}
    ports = [port for _, _, port in relayed_ports(manifest).values()]
    calls: list[_Call] = []
    for index, variant in enumerate(manifest.interface.variants):
        if variant.loss is None:
            continue
        bit, sizes = 1 << index, {}
        for given in variant.inputs:
            for axis, size in enumerate(given.shape):
                if isinstance(size, str) and size.isidentifier() and size not in sizes:
                    sizes[size] = (given.path, axis)
        call = _Call(
            training=[variant.training],
            inputs=variant.inputs,
            constants=variant.constants,
            flags={flag: bool(on & bit) for flag, on in manifest.flags.items() if flag in taken},
            sizes=sizes,
            guards=variant.guards,
            loss=names[variant.loss],
            crossing=[
                (names[port.value], port.dtype, port.shape_in(bit), bool(port.needs_grad & bit))
                for port in ports
                if port.variants & bit
            ],
        )
        if call in calls and not variant.cases:
            calls[calls.index(call)].training.append(variant.training)
        else:
            calls.append(call)
    return calls
