"""A rank that `local_ranks.py` has started. Its argument is the folder that holds the job."""

import contextlib
import os
import pickle
import signal
import sys
import threading
import traceback
import warnings
from pathlib import Path

from autopart.errors import AutopartError, AutopartWarning, RankError
from autopart.runtime.launch.job import FAILURE_FILE, JOB_FILE, RESULT_FILE, Job


def main() -> None:
    """Run the job. The process is autopart's own, so its signals and warnings are set for good."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears Ctrl-C too, and ends the ranks
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    folder = Path(sys.argv[1])
    warnings.simplefilter("ignore")
    warnings.simplefilter("default", AutopartWarning)
    warnings.showwarning = lambda message, *_, **__: print(f"Warning: {message}", file=sys.stderr)

    from autopart.runtime.comm.transport import DistributedTransport

    try:
        job: Job = pickle.loads((folder / JOB_FILE).read_bytes())
        transport = DistributedTransport(job.ranks, job.device, job.timeout)
        transport.watchdog.report = lambda cause: _record(folder, RankError, cause)  # type: ignore[method-assign]
        result = job.work(transport)
        if transport.rank == 0:
            (folder / RESULT_FILE).write_bytes(pickle.dumps(result))
        transport.close()
    except Exception as error:
        _record_error(folder, error)
        sys.exit(1)
    # A thread of gloo's that frees its last tensor while Python shuts down aborts the process.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


def _exit_with_parent() -> None:
    while os.read(0, 1):
        pass
    os._exit(1)


def _record_error(folder: Path, error: BaseException) -> None:
    notes = getattr(error, "__notes__", [])
    if isinstance(error, AutopartError):
        _record(folder, RankError if notes else type(error), "\n".join([str(error), *notes]))
    else:
        trace = "".join(traceback.format_exception(error, limit=-3)).strip()
        _record(folder, RankError, f"Rank {os.environ['RANK']} raised an error.\n{trace}")


def _record(folder: Path, kind: type[AutopartError], message: str) -> None:
    """Only the first to fail gets to write. The others fail because it has."""
    (own := folder / f"{os.getpid()}.pickle").write_bytes(pickle.dumps((kind.__name__, message)))
    with contextlib.suppress(FileExistsError):
        os.link(own, folder / FAILURE_FILE)
    own.unlink()
