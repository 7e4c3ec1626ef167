"""`autopart.links`: the links between ranks, as a cluster file."""

from __future__ import annotations

from autopart.api.options import check_devices
from autopart.api.ranks import is_first_rank
from autopart.errors import AutopartError
from autopart.ir import files
from autopart.ir.cluster import ClusterFile
from autopart.ir.files import StrPath


def links(
    devices: int = 2,
    out: StrPath | None = None,
    *,
    device: str | None = None,
    timeout: float = 600.0,
) -> ClusterFile:
    """Measure the links between ranks, and describe their hosts. Save the result to `out`."""
    check_devices(devices)
    if devices == 1:
        raise AutopartError("A link needs two ranks. Give -n 2 or more.")
    if out is not None and is_first_rank():
        files.check_replaceable(ClusterFile, out)
    from autopart.profiling.links import survey
    from autopart.runtime.launch.job import Job
    from autopart.runtime.launch.start import start

    described: ClusterFile = start(Job(survey, devices, device, timeout)).as_cluster()
    if out is not None and is_first_rank():
        files.write(described, out)
    return described
