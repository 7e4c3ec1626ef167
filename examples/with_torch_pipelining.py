"""Train a small T5 under torch.distributed.pipelining.

autopart partition examples/tiny_t5.py:build -n 2 --for torch-pipelining -o generated/t5
autopart export generated/t5 --to torch-pipelining
torchrun --standalone --nproc-per-node 2 examples/with_torch_pipelining.py
"""

import os
import sys

import torch
import torch.distributed as dist
from tiny_t5 import build, copying_rows

sys.path.append("generated")
import t5_torch_pipelining as split

device = "cpu"
if torch.cuda.is_available():
    torch.cuda.set_device(device := f"cuda:{os.environ['LOCAL_RANK']}")
dist.init_process_group("gloo" if device == "cpu" else "nccl")
torch.manual_seed(0)  # for the same weights on every rank
pipe = split.Pipeline(build()[0].state_dict(), device)
torch.manual_seed(dist.get_rank())  # and other dropout

optimizer = torch.optim.AdamW(pipe.parameters(), lr=1e-3)
for step in range(21):
    optimizer.zero_grad()
    loss = pipe.step(copying_rows(16, seed=step))
    pipe.clip_grad_norm_(1.0)
    optimizer.step()
    if dist.get_rank() == 0 and step % 5 == 0:
        print(f"step {step}: loss {loss:.3f}")
dist.destroy_process_group()
