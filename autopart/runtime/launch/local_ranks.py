"""Starting ranks on this host, and ending them all as soon as one fails."""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch.distributed as dist

from autopart import errors
from autopart.errors import AutopartError, RankError
from autopart.process.threads import threads_for
from autopart.runtime.launch.job import FAILURE_FILE, JOB_FILE, RESULT_FILE, Job

MOST_RANKS = 64
_MAIN = "from autopart.runtime.launch.rank_main import main; main()"
_TIME_TO_REPORT = 8.0  # seconds in which the others may say where a dead rank was


def run_locally(job: Job) -> Any:
    """Return rank 0's result, or raise the first cause of a failure. No rank outlives this call."""
    if job.ranks > MOST_RANKS:
        raise AutopartError(
            f"This bundle has {job.ranks} ranks, and at most {MOST_RANKS} start on one host. "
            "Start them with `torchrun --nnodes H --nproc-per-node N -m autopart ...`."
        )
    listener = socket.create_server(("127.0.0.1", 0))
    address, port = listener.getsockname()
    store = dist.TCPStore(  # type: ignore[attr-defined]
        address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    # What torchrun would set.
    environment = {
        **({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}),
        **os.environ,
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(job.ranks)),
        "MASTER_ADDR": address,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "OMP_NUM_THREADS": str(job.threads or threads_for(job.ranks)),
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
    }
    processes: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryDirectory(prefix="autopart-") as folder:
        Path(folder, JOB_FILE).write_bytes(pickle.dumps(job))
        try:
            for rank in map(str, range(job.ranks)):
                own = environment | {"RANK": rank, "LOCAL_RANK": rank}
                command = [sys.executable, "-P", "-c", _MAIN, folder]
                processes.append(subprocess.Popen(command, env=own, stdin=subprocess.PIPE))
            _supervise(processes, Path(folder, FAILURE_FILE))
            return pickle.loads(Path(folder, RESULT_FILE).read_bytes())
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.communicate()
            del store


def _supervise(processes: list[subprocess.Popen[bytes]], failure: Path) -> None:
    """Return once all ranks have ended well, or raise what the first to fail has recorded."""
    while not any(codes := [process.poll() for process in processes]) and not failure.exists():
        if None not in codes:
            return
        time.sleep(0.05)
    ended = ""
    if not failure.exists():
        rank, code = next((rank, code) for rank, code in enumerate(codes) if code)
        ended = f"Rank {rank} exited with status {code}."
        if code < 0:
            hint = ", perhaps for lack of memory" if code == -signal.SIGKILL else ""
            ended = f"Rank {rank} was ended by signal {-code} ({signal.strsignal(-code)}){hint}."
        for process in processes:
            process.terminate()
        deadline = time.monotonic() + _TIME_TO_REPORT
        while time.monotonic() < deadline and not failure.exists():
            if all(process.poll() is not None for process in processes):
                break
            time.sleep(0.05)
    kind, message = RankError.__name__, ""
    with contextlib.suppress(FileNotFoundError):
        kind, message = pickle.loads(failure.read_bytes())
    raise getattr(errors, kind)("\n".join(filter(None, [message, ended])))
