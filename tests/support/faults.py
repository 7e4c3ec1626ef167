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


def timeout_for(fault):
    """Only a rank that is stuck may need the time-out to be found."""
    return 20 if fault == "hangs" else 1000


@dataclasses.dataclass
class Faulty:
    folder: os.PathLike
    fault: str

    def __call__(self, transport=None):
        pipe = autopart.Pipeline(self.folder, timeout=timeout_for(self.fault), transport=transport)
        calls = itertools.count()

        def fail(module, _):
            if type(module).__name__ == "Stage1" and next(calls) == 2:
                if self.fault == "dies":
                    os.kill(os.getpid(), signal.SIGKILL)
                time.sleep(1000 if self.fault == "hangs" else 0)
                raise ZeroDivisionError("on purpose")

        register_module_forward_pre_hook(fail)
        ids = torch.ones(12, 6, dtype=torch.int64)
        try:
            pipe.step({"input_ids": ids, "labels": ids})
        except ZeroDivisionError:
            time.sleep(1000 if "lingers" in self.fault else 0)
            raise


if __name__ == "__main__":
    Faulty(*sys.argv[1:])()
