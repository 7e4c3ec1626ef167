"""Megatron and torchtitan build their own models, so their own code must agree with the plan."""

import dataclasses
import json
import re
import shlex

import pytest
import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import LayerType
from megatron.core.transformer.pipeline_parallel_layer_layout import PipelineParallelLayerLayout
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.distributed import pipeline_parallel
from torchtitan.models.common import Embedding, Linear, RMSNorm
from torchtitan.models.common.decoder import Decoder

import autopart
from autopart.solve.stored import read_bundle
from tests.support import models
from tests.support.parity import split

LAYERS = 6
CASES = [
    (2, {"schedule": "1f1b"}),
    (3, {"schedule": "interleaved", "recompute": "always"}),
    (2, {"cut_before": ["model.layers.0", "model.layers.4", "model.norm"]}),
    (4, {"replicas": 2}),
    (8, {}),
    (8, {"replicas": 2, "tensor_parallel": 2}),
]


class Outline(Decoder):
    """torchtitan's own models need torch 2.15. The class that they derive from does not."""

    def _apply_fsdp(self, **options):
        raise NotImplementedError


def decoder(layers, width=16, vocabulary=40):
    class Config(Decoder.Config):
        first_full_attention = None

        def get_nparams_and_flops(self, model, seq_len):
            raise NotImplementedError

    config = Config(
        max_context_length=128,
        dim=width,
        vocab_size=vocabulary,
        tok_embeddings=Embedding.Config(num_embeddings=vocabulary, embedding_dim=width),
        layers=[Linear.Config(in_features=width, out_features=width)] * layers,
        norm=RMSNorm.Config(normalized_shape=width),
        lm_head=Linear.Config(in_features=width, out_features=vocabulary),
    )
    return Outline(config)


def exported(folder, target, devices, options):
    """Return the text, the plan, and the layers whose weights each stage file holds."""
    plan = split(
        models.llama(LAYERS), models.tokens(2, 8), folder, devices, target=target, **options
    )
    layers = [
        sorted({int(number) for number in re.findall(r"layers\.(\d+)", " ".join(ports.state))})
        for ports in read_bundle(folder)[0].stages
    ]
    return autopart.export_to(folder, target).path.read_text(), plan, layers


@pytest.mark.parametrize(("devices", "options"), CASES)
def test_megatrons_parser_validates_the_layout_and_deals_as_planned(devices, options, tmp_path):
    text, plan, layers = exported(tmp_path / "llama", "megatron", devices, options)
    flags = {
        name[2:].replace("-", "_"): int(values[0]) if values[0].isdecimal() else values[0]
        for name, *values in map(shlex.split, text.splitlines())
        if values
    }
    layout = PipelineParallelLayerLayout(flags["pipeline_model_parallel_layout"], plan.pp_size)
    layout.validate_layer_layout(LAYERS, None)
    for index, stage in enumerate(plan.stages):
        assert layout.layout[stage.device][index // plan.pp_size].count(LayerType.decoder) == len(
            layers[index]
        )
    assert flags.pop("global_batch_size") == flags.pop("micro_batch_size") * 4 * devices
    assert flags.pop("seq_length") == 8
    config = TransformerConfig(
        hidden_size=16, num_attention_heads=2, pipeline_dtype=torch.float32, **flags
    )
    assert (config.recompute_num_layers or 0) == max(len(s.recomputed_blocks) for s in plan.stages)


@pytest.mark.parametrize(("devices", "options"), CASES)
def test_torchtitans_splitter_drops_nothing_and_places_as_planned(devices, options, tmp_path):
    text, plan, layers = exported(tmp_path / "llama", "torchtitan", devices, options)
    parallelism = dataclasses.replace(ParallelismConfig(), **json.loads(text))
    model = decoder(LAYERS)
    stages = parallelism.pipeline_parallel_module_fqns_per_model_part
    parts = [pipeline_parallel._split_module(model, names) for names in stages]
    assert sorted(name for part in parts for name in part.state_dict()) == sorted(
        model.state_dict()
    )
    assert [list(map(int, part.layers)) for part in parts] == layers
    for rank in range(plan.pp_size):
        own = pipeline_parallel._get_pp_rank_to_stage_indices_mapping(
            rank, plan.pp_size, parallelism.pipeline_parallel_schedule, len(stages)
        )
        assert list(own) == [index for index, home in enumerate(plan.placement) if home == rank]
