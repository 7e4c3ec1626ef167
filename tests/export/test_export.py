"""What `export` writes and refuses. None of it needs a trainer."""

import copy
import json
import runpy
import shlex
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from autopart_cli.main import main
from click.testing import CliRunner
from safetensors.torch import save_file

import autopart
from autopart.export.remedy import partition_command
from autopart.export.support import builder_base
from autopart.ir.targets import EXPORTS
from autopart.solve.stored import read_bundle
from tests.support import models
from tests.support.parity import assert_pipeline_matches, close, gradients, split
from tests.support.shared import split_shared

pytestmark = pytest.mark.end_to_end


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def test_a_refusal_names_the_limit_and_a_command_that_works(tmp_path):
    models.llama(4).config.save_pretrained(tmp_path / "my llama")
    cuts = [f"--cut-before=model.layers.{number}.mlp.up_proj" for number in range(4)]
    settings = ["--hardware", "t4", "--seq-len", 9, "--memory", "3GB", "--microbatches", 6, *cuts]
    folder = tmp_path / "my bundle"
    assert not command(
        "partition", tmp_path / "my llama", "-n", 2, "-o", folder, *settings
    ).exit_code
    limits = {
        "megatron": "cuts only between whole layers, and stage 1 starts in",
        "device-map": "moves values only into whole modules",
        "deepspeed": "gives each device one stage",
    }
    refusals = {target: command("export", folder, "--to", target) for target in limits}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cache", "my bundle", "my llama"]
    for target, refusal in refusals.items():
        assert refusal.exit_code == 2 and limits[target] in refusal.stderr
        remedy = command(*shlex.split(refusal.stderr.splitlines()[-1])[1:])
        assert not remedy.exit_code, remedy.stderr
        figures = json.loads(command("inspect", folder, "--json").stdout)
        assert (figures["sizes"]["seq"], figures["devices"][0]["memory_limit"]) == (9, 3e9)
        done = command("export", folder, "--to", target)
        assert (done.exit_code, done.stderr) == (0, "") and "To use it" in done.stdout


@pytest.mark.parametrize(
    ("model", "target", "options", "message"),
    [
        ("t5", "megatron", {}, "decoder-only language models, and this one's task is seq2seq-lm"),
        ("gpt2", "torchtitan", {}, "cannot tie weights.*transformer.wte.weight"),
        ("gpt2", "device-map", {"granularity": "block"}, "all users of transformer.wte.weight"),
        ("llama", "deepspeed", {"schedule": "gpipe"}, "runs the schedule 1f1b"),
        ("llama", "torch-pipelining", {"inference": True}, "is for training"),
        ("llama", "device-map", {"replicas": 2}, "has no replicas"),
        ("llama", "torchtitan", {"recompute": "always", "cut_before": "model.layers.1"}, "or none"),
    ],
)
def test_what_a_target_cannot_express_is_refused(model, target, options, message, tmp_path):
    options = {"schedule": "1f1b"} | options
    batch = (models.t5_batch if model == "t5" else models.tokens)(2, 8)
    split_shared(getattr(models, model)(), batch, tmp_path / "bundle", **options)
    with pytest.raises(autopart.AutopartError, match=message):
        autopart.export_to(tmp_path / "bundle", target)


def test_a_plan_that_the_targets_buffers_would_overfill_is_refused(tmp_path):
    model, batch = models.Stack(), models.stack_batch(64, 64)
    options = {"schedule": "1f1b", "microbatches": 512, "memory": "20MiB"}
    split(model, batch, tmp_path / "bundle", **options)
    with pytest.raises(autopart.AutopartError, match=r"needs .* MiB more for this plan"):
        autopart.export_to(tmp_path / "bundle", "torch-pipelining")


def test_a_plan_for_a_target_still_runs_on_autoparts_runtime(tmp_path):
    model, cuts = models.t5(), ["encoder.block.1", "decoder.block.0", "decoder.block.1"]
    split_shared(
        model, models.t5_batch(2, 8), tmp_path / "t5", 4, target="deepspeed", cut_before=cuts
    )
    assert_pipeline_matches(tmp_path / "t5", model, models.t5_batch(5, 7))


@pytest.mark.parametrize(
    ("model", "dtype", "replicas", "expected"),
    [
        ("llama", torch.bfloat16, 1, ["--bf16", "--untie-embeddings-and-output-weights"]),
        ("gpt2", torch.float16, 2, ["--overlap-grad-reduce", "--fp16", "--use-tp-pp-dp-mapping"]),
    ],
)
def test_megatrons_switches(model, dtype, replicas, expected, tmp_path):
    model, folder = getattr(models, model)(2).to(dtype), tmp_path / "bundle"
    split_shared(
        model, models.tokens(2, 8), folder, 2 * replicas, target="megatron", replicas=replicas
    )
    lines = autopart.export_to(folder, "megatron").path.read_text().splitlines()
    assert [line for line in lines if " " not in line] == expected


def test_megatron_and_torchtitan_get_the_degrees_and_others_refuse_them(tmp_path):
    def exported(target, shard):
        layout = {"tensor_parallel": 2, "replicas": 2, "shard": shard, "target": target}
        split_shared(models.llama(4), models.tokens(2, 8), tmp_path / target, 8, **layout)
        return autopart.export_to(tmp_path / target, target).path.read_text()

    assert set(exported("megatron", "optimizer").splitlines()) >= {
        "--pipeline-model-parallel-size 2",
        "--tensor-model-parallel-size 2",
        "--sequence-parallel",
        "--use-distributed-optimizer",
    }
    fields = json.loads(exported("torchtitan", "full"))
    assert {name: size for name, size in fields.items() if name.endswith("_degree")} == {
        "pipeline_parallel_degree": 2,
        "data_parallel_replicate_degree": 1,
        "data_parallel_shard_degree": 2,
        "tensor_parallel_degree": 2,
    }
    for target in ("megatron", "deepspeed", "torch-pipelining"):
        with pytest.raises(autopart.AutopartError, match="--shard full"):
            autopart.export_to(tmp_path / "torchtitan", target)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    """A plan that every target can express."""
    folder = tmp_path_factory.mktemp("exported") / "llama-4"
    options = {"schedule": "1f1b", "cut_before": "model.layers.3"}
    split_shared(models.llama(4), models.tokens(2, 8), folder, **options)
    return folder


def test_each_target_is_written_without_torch_or_a_trainer(bundle, tmp_path):
    script = (
        "import sys, autopart\n"
        "sys.modules.update(dict.fromkeys(['torch', 'transformers', 'deepspeed', 'accelerate']))\n"
        f"for target in {list(EXPORTS)}:\n"
        f"    autopart.export_to({str(bundle)!r}, target, {str(tmp_path)!r})"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=99
    )
    assert not done.returncode, done.stderr
    assert "This plan was not solved for DeepSpeed" in done.stderr

    assert (
        "--pipeline-model-parallel-layout 'Et*3|tL'\n"
        in (tmp_path / "llama_4_megatron.txt").read_text()
    )
    fields = json.loads((tmp_path / "llama_4_torchtitan.json").read_text())
    assert fields["pipeline_parallel_module_fqns_per_model_part"] == [
        ["tok_embeddings", "layers.0", "layers.1", "layers.2"],
        ["layers.3", "norm", "lm_head"],
    ]
    assert json.loads((tmp_path / "llama_4_device_map.json").read_text()) == {
        **dict.fromkeys(["model.embed_tokens", "model.rotary_emb"], 0),
        **{f"model.layers.{number}": number // 3 for number in range(4)},
        **dict.fromkeys(["model.norm", "lm_head"], 1),
    }
    for task in (["check"], ["format", "--check"]):
        tidy = [
            sys.executable,
            "-m",
            "ruff",
            *task,
            "--isolated",
            "--no-cache",
            "--quiet",
            tmp_path,
        ]
        subprocess.run(tidy, check=True, timeout=60)
    assert not any("import autopart" in path.read_text() for path in tmp_path.glob("*.py"))


@pytest.mark.filterwarnings("ignore:This plan was not solved")
def test_a_file_that_differs_is_not_overwritten_unasked(bundle, tmp_path):
    arguments = ["export", bundle, "--to", "deepspeed", "-o", path := tmp_path / "mine.py"]
    assert [command(*arguments).exit_code for _ in range(2)] == [0, 0]
    path.write_text("my work")
    assert (command(*arguments).exit_code, path.read_text()) == (2, "my work")
    assert command(*arguments, "--force").exit_code == 0 and "PipelineModule" in path.read_text()
    for name, message in (("deepspeed.py", "would hide"), ("my-file.py", "cannot import")):
        assert message in command(*arguments[:-1], tmp_path / name).stderr
    assert "Did you mean 'megatron'" in command("export", bundle, "--to", "megatorn").stderr


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


@pytest.mark.usefixtures("one_rank")
def test_a_builder_reads_checkpoints_and_checks_what_it_is_given(tmp_path):
    model, batch, folder = models.gpt2().eval(), models.tokens(4, 8), tmp_path / "bundle"
    split(model, batch, folder, 1, target="torch-pipelining")
    pipeline = runpy.run_path(str(autopart.export_to(folder, "torch-pipelining").path))["Pipeline"]
    # As GPT-2 is published: without the prefix, and with the tied weight once.
    stored = model.transformer.state_dict()
    save_file(stored, path := tmp_path / "model.safetensors")
    pipe = pipeline(path).eval()
    close(pipe.loss(batch), model(**batch).loss.detach())

    model.save_pretrained(tmp_path / "shards", max_shard_size="5KB")
    save_file({"transformer.ln_f.weight": torch.zeros(16)}, tmp_path / "shards/stale.safetensors")
    close(pipeline(tmp_path / "shards").state_dict(), model.state_dict())

    mistakes = {
        "must be torch.int64": batch | {"labels": batch["labels"].int()},
        r"is \[4, 7\], and must be \[4, 8\]": batch | {"labels": batch["labels"][:, 1:]},
        "hold only where": {name: tensor[:, :1] for name, tensor in batch.items()},
        "take one of": batch | {"output_attentions": True},
    }
    for message, wrong in mistakes.items():
        with pytest.raises(ValueError, match=message):
            pipe.loss(wrong)
    with pytest.raises(ValueError, match=r"wpe\.weight is \[3\]"):
        pipeline(stored | {"wpe.weight": torch.ones(3)})
    with pytest.raises(KeyError, match="hold no"):
        pipeline({})
    with pytest.raises(FileNotFoundError, match="no safetensors"):
        pipeline("openai-community/gpt2")
    split(model, batch, folder, 1, target="torch-pipelining", recompute="always")
    with pytest.raises(RuntimeError, match="now holds another plan"):
        pipeline(path)


@pytest.mark.parametrize("updated", [[], ["scale"]])
def test_a_builders_recomputation_survives_a_second_backward(updated, monkeypatch):
    class Growing(torch.nn.Linear):
        def forward(self, x):
            if updated:
                self.scale += 1
            return (super().forward(x) * self.scale.clone()).tanh()

    monkeypatch.setattr(builder_base, "UPDATED_BUFFERS", updated)
    original, rows = Growing(4, 4), torch.randn(2, 4)
    original.register_buffer("scale", torch.ones(()))
    recomputing = copy.deepcopy(original)
    builder_base.recompute(recomputing, dict(recomputing.named_buffers()))
    if not updated:
        recomputing.compile(backend="eager", fullgraph=True)
    for module in (original, recomputing):
        loss = module(rows).sum()
        for _ in range(2):
            loss.backward(retain_graph=True)
    close(gradients(recomputing), gradients(original))
    close(recomputing.scale, original.scale)


@pytest.mark.usefixtures("one_rank")
def test_a_builder_reads_berts_old_names(tmp_path):
    model, folder = models.bert(), tmp_path / "bundle"
    split_shared(model, models.tokens(2, 8), folder, 1, target="torch-pipelining")
    pipeline = runpy.run_path(str(autopart.export_to(folder, "torch-pipelining").path))["Pipeline"]
    old = {n.replace("LayerNorm.bias", "LayerNorm.beta"): t for n, t in model.state_dict().items()}
    close(pipeline(old).state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("target", "forward", "message"),
    [
        ("deepspeed", lambda m, x, y: m.c(m.b(m.a(x))), "returns no loss"),
        ("megatron", lambda m, x, y: (m.c(m.b(m.a(x))) - y).mean(), "one numbered stack"),
    ],
)
def test_a_model_that_no_plan_would_suit_gets_no_command(target, forward, message, tmp_path):
    split(models.Around(forward), models.pair(2), tmp_path / "bundle", inference=True)
    with pytest.raises(autopart.AutopartError, match=message) as caught:
        autopart.export_to(tmp_path / "bundle", target)
    assert "autopart.partition(" not in str(caught.value)


def test_the_settings_and_the_remedy_carry_autocast_and_compilation(tmp_path):
    options = {"autocast": "bfloat16", "compile": True, "target": "torchtitan", "schedule": "1f1b"}
    split_shared(models.llama(2), models.tokens(2, 8), folder := tmp_path / "b", **options)
    usage = autopart.export_to(folder, "torchtitan").usage
    assert "mixed_precision_param = 'bfloat16'" in usage and "local_compile_regions" in usage
    with (
        pytest.warns(autopart.AutopartWarning, match="not solved for Megatron"),
        pytest.warns(autopart.AutopartWarning, match="will run it eagerly"),
    ):
        assert "--bf16" in autopart.export_to(folder, "megatron").path.read_text().split()
    remedy = partition_command(folder, *read_bundle(folder), EXPORTS["deepspeed"])
    assert "autocast='bfloat16', compile=True" in remedy


def preference(m, x, y):
    chosen, rejected = m.b(m.a(x + y)).sum(1).chunk(2)
    return (chosen - rejected).sigmoid().mean()


def with_images(m, x, y):
    return m.b(m.a(x).masked_scatter(x > 0, m.c(y))).square().mean()


@pytest.mark.filterwarnings("ignore::autopart.AutopartWarning")
@pytest.mark.parametrize(
    ("forward", "rows", "message"),
    [(preference, 2, "in groups of 2"), (with_images, 3, "y does not line up")],
)
def test_a_batch_that_is_no_plain_list_of_rows_gets_no_builder(forward, rows, message, tmp_path):
    split(models.Around(forward), (models.pair(2)[0], models.pair(rows)[1]), tmp_path / "b")
    for target in ("torch-pipelining", "deepspeed"):
        with pytest.raises(autopart.AutopartError, match=message):
            autopart.export_to(tmp_path / "b", target, tmp_path)
