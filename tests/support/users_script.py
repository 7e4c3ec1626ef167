"""A user's script under torchrun. Each rank writes what it saw to `FOLDER/RANK.json`."""

import gc
import json
import os
import signal
import sys
from pathlib import Path

import torch

import autopart
from autopart.runtime.comm import transport
from tests.support.page_faults import freed_memory_is_kept


def process_state(block_size):
    return {
        "keeps memory": freed_memory_is_kept(block_size),
        "handles SIGTERM": signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL,
        "interface": os.environ.get("GLOO_SOCKET_IFNAME"),
    }


def batch_of(ids):
    return {"input_ids": ids, "labels": ids}


def random_draws(pipe):
    """Two replicas get the same row. A step raises if the ranks' batches have come apart."""
    twice, nine = batch_of(torch.arange(6).repeat(2, 1)), torch.arange(54).view(9, 6) % 40
    torch.manual_seed(0)
    first, second = (pipe.predict(twice)["logits"] for _ in range(2))
    pipe.step(batch_of(nine[:3]))
    pipe.step(batch_of(nine[torch.randperm(9)]))
    torch.manual_seed(0)
    again = pipe.predict(twice)["logits"]
    before = torch.get_rng_state()
    pipe.eval().step(twice)
    return {
        "ranks differ": not first[0].equal(first[1]),
        "calls differ": not first.equal(second),
        "a seed repeats them": again.equal(first),
        "evaluation draws nothing": torch.get_rng_state().equal(before),
    }


def main(bundle, folder):
    transport.interface_to_first_host = lambda: "lo"  # as if there were several hosts
    seen = {"before": process_state(2**26)}
    pipe = autopart.Pipeline(bundle, timeout=100)
    seen["draws"] = random_draws(pipe)
    seen["during"] = process_state(2**26)
    del pipe
    gc.collect()
    seen["after"] = process_state(2**27)  # larger than any gap that the heap may have left
    Path(folder, f"{os.environ['RANK']}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
