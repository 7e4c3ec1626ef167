"""Spread a small T5 with accelerate. Without two GPUs, the CPU and the disk stand in for them.

autopart partition examples/tiny_t5.py:build -n 2 --for device-map --inference -o generated/t5
autopart export generated/t5 --to device-map
python examples/with_device_map.py
"""

import json
from pathlib import Path

import accelerate
import torch
from tiny_t5 import build

device_map = json.loads(Path("generated/t5_device_map.json").read_text())
if torch.cuda.device_count() < 2:
    device_map = {name: ("cpu", "disk")[device] for name, device in device_map.items()}

model, batch = build()
model = accelerate.dispatch_model(model.eval(), device_map, offload_dir="generated/offload")
for name, device in model.hf_device_map.items():
    print(f"{device}  {name}")
with torch.no_grad():
    print(f"loss {model(**batch).loss:.3f}")
