"""Put a plan into torchtitan's config, and show what each stage gets.

autopart partition examples/tiny_llama.py:build -n 2 --for torchtitan -o generated/llama
autopart export generated/llama --to torchtitan
python examples/with_torchtitan.py
"""

import dataclasses
import json
from pathlib import Path

from torchtitan.config.parallelism import ParallelismConfig

fields = json.loads(Path("generated/llama_torchtitan.json").read_text())
parallelism = dataclasses.replace(ParallelismConfig(), **fields)

print(f"{parallelism.pipeline_parallel_schedule}, {parallelism.num_pp_microbatches} microbatches")
for stage, names in enumerate(parallelism.pipeline_parallel_module_fqns_per_model_part):
    print(
        f"stage {stage} on rank {stage % parallelism.pipeline_parallel_degree}: {', '.join(names)}"
    )
