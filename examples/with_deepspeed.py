"""Train a small T5 under DeepSpeed's pipeline engine.

autopart partition examples/tiny_t5.py:build -n 2 --for deepspeed -o generated/t5
autopart export generated/t5 --to deepspeed
torchrun --standalone --nproc-per-node 2 examples/with_deepspeed.py
"""

import sys

import deepspeed
import torch
import torch.distributed as dist
from tiny_t5 import build, copying_rows

sys.path.append("generated")
import t5_deepspeed as split

deepspeed.init_distributed("nccl" if torch.cuda.is_available() else "gloo")
torch.manual_seed(0)  # for the same weights on every rank
module = split.Pipeline(build()[0].state_dict())
torch.manual_seed(dist.get_rank())  # and other dropout

engine, *_ = deepspeed.initialize(
    model=module,
    optimizer=torch.optim.AdamW(module.parameters(), lr=1e-3),
    config=split.CONFIG | {"gradient_clipping": 1.0},
)
for step in range(21):
    loss = engine.train_batch(split.microbatches(engine, copying_rows(16, seed=step)))
    if dist.get_rank() == 0 and step % 5 == 0:
        print(f"step {step}: loss {loss:.3f}")
dist.destroy_process_group()
