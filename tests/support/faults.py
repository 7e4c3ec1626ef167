"""A job in which rank 1 fails in its third forward pass."""

import dataclasses
import itertools
import os
import signal
import sys
import time

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

import autopart

NO_TIMEOUT = 1000  # only a rank that is stuck may need the time-out to be found


@dataclasses.dataclass
class Faulty:
    folder: os.PathLike
    fault: str

    def __call__(self, transport=None):
        ids = torch.ones(12, 6, dtype=torch.int64)
        batch = {"input_ids": ids, "labels": ids}
        pipe = autopart.Pipeline(self.folder, timeout=NO_TIMEOUT, transport=transport)
        if self.fault == "hangs":
            # After a step all is imported and the ranks are level, so a short time-out will do.
            pipe.step(batch)
            pipe = autopart.Pipeline(self.folder, timeout=4)
        calls = itertools.count()

        def fail(module, _):
            if type(module).__name__ == "Stage1" and next(calls) == 2:
                if self.fault == "dies":
                    os.kill(os.getpid(), signal.SIGKILL)
                time.sleep(1000 if self.fault == "hangs" else 0)
                raise ZeroDivisionError("on purpose")

        register_module_forward_pre_hook(fail)
        try:
            pipe.step(batch)
        except ZeroDivisionError:
            time.sleep(1000 if "lingers" in self.fault else 0)
            raise


if __name__ == "__main__":
    Faulty(*sys.argv[1:])()
