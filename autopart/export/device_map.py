"""A device map, for `from_pretrained` and accelerate."""

import json

from autopart.errors import AutopartError
from autopart.export.request import ExportRequest, Written
from autopart.solve.targets import module_hooks
from autopart.solve.targets.limits import devices_of_ops, divided_calls


def write(job: ExportRequest) -> Written:
    source, recorded = job.manifest.source, job.manifest.pretrained
    usage = [f"device_map = json.loads(Path({str(job.out)!r}).read_text())"]
    if recorded and source.kind in ("hub", "folder") and not source.lora:  # PEFT renames modules
        kind = recorded.config["architectures"][0]
        usage += [
            f"model = transformers.{kind}.from_pretrained(",
            f"    {source.location!r}, device_map=device_map, dtype={job.plan.dtype!r}",
            ")",
        ]
    else:
        first = job.plan.stages[0].device
        usage.append(f"model = accelerate.dispatch_model(model, device_map, main_device={first})")
    usage.append("# One device works at a time. autopart.parallelize overlaps microbatches.")
    return Written(json.dumps(_device_map(job), indent=2) + "\n", usage)


def _device_map(job: ExportRequest) -> dict[str, int]:
    """Name the largest modules that are on one device, and then every tensor outside those."""
    chain, state = job.candidate.model.chain, job.manifest.interface.state
    homes, divided = devices_of_ops(job.candidate), divided_calls(job.candidate)
    if len(set(homes)) == 1:
        return {"": 0}
    found: dict[str, int] = {}
    used: dict[int, int] = {}
    hooks = module_hooks.hooked_nodes(chain, divided)
    for node, (call, position) in zip(chain.profile.nodes, hooks, strict=True):
        device = homes[position]
        used |= dict.fromkeys(state.keys() & node.inputs, device)
        if call is not None:
            found.setdefault(chain.profile.calls[call].path, device)
    found = {path: device for path, device in found.items() if _above(path, found) is None}

    def covering(name: str) -> int | None:
        return found[name] if name in found else _above(name, found)

    rest: dict[str, int] = {}
    for value, tensor in state.items():
        if tensor.kind == "constant":
            continue
        devices = {covering(name) for name in tensor.names} | {used.get(value)}
        if len(devices - {None}) > 1 and tensor.kind == "parameter":
            raise AutopartError(
                f"A device map keeps {' and '.join(tensor.names)} on one device, and this plan "
                "parts them. Put the modules around them together with --keep-whole."
            )
        device = min((device for device in devices if device is not None), default=homes[0])
        rest |= {name: device for name in tensor.names if covering(name) is None}
    for name, device in rest.items():
        owner = name.rpartition(".")[0]
        inside = {d for other, d in rest.items() if other.startswith(owner + ".")}
        is_whole = inside == {device} and not any(path.startswith(owner + ".") for path in found)
        if covering(name) is None:
            found[owner if is_whole else name] = device
    return found


def _above(path: str, devices: dict[str, int]) -> int | None:
    return next(
        (devices[parent] for parent in module_hooks.parents(path) if parent in devices), None
    )
