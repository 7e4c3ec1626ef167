"""Starting local ranks, and ending them all as soon as one fails."""

import os
import subprocess
import sys
import time
from pathlib import Path

_MAIN = "from autopart.verification.rank import main; main()"


def threads_for(ranks: int) -> int:
    return max((os.cpu_count() or 1) // ranks, 1)


def run_ranks(folder: Path, ranks: int) -> int | None:
    """Wait for the ranks, and return the first that failed. Each one's output is logged."""
    environment = os.environ | {
        "OMP_NUM_THREADS": str(threads_for(ranks)),
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
    }
    processes: list[subprocess.Popen[bytes]] = []
    try:
        for rank in range(ranks):
            command = [sys.executable, "-P", "-c", _MAIN, str(folder), str(rank)]
            with (folder / f"{rank}.log").open("wb") as log:
                processes.append(
                    subprocess.Popen(
                        command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
                    )
                )
        while True:
            codes = [process.poll() for process in processes]
            if any(codes) or None not in codes:
                return next((rank for rank, code in enumerate(codes) if code), None)
            time.sleep(0.05)
    finally:
        for process in processes:
            process.kill()
            process.wait()
