"""Real processes, which none outlives."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
AUTOPART = [sys.executable, "-m", "autopart"]


def torchrun(ranks):
    rendezvous = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    options = ["--nproc-per-node", str(ranks), "--local-addr", "127.0.0.1", *rendezvous]
    return [sys.executable, "-m", "torch.distributed.run", *options]


@contextlib.contextmanager
def started(*command, cwd=None, **variables):
    """Yield a process that leads a group of its own, as a shell's job does."""
    # A background job ignores Ctrl-C, and its children would too. `preexec_fn` could mend that,
    # but needs a full fork, which a process with a large heap is refused.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(
        list(map(str, command)),
        env=os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"} | variables,
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        if process.poll() is None:
            process.terminate()  # so that torchrun ends its workers
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(40)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def finished(*command, timeout=200, **variables):
    """Return the exit status and both streams. They close only once every rank has gone."""
    with started(*command, **variables) as process:
        out, err = process.communicate(timeout=timeout)
    return process.returncode, out, err


def wait_until(condition, process):
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.01)
