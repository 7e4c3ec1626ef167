"""Exported builders on real ranks, against the unsplit model. Each rank runs this file."""

import copy
import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

import autopart
from autopart.ops.fixed_draws import FixedDraws
from examples import prefix_lm
from tests.support import models
from tests.support.parity import close, gradients, reference, split
from tests.support.processes import finished, torchrun


def prefix_batch(rows, length, seed=0):
    torch.manual_seed(seed)
    return prefix_lm.make_batch(rows)


class Normalised(nn.Module):
    """Its batch is a tuple, and its forward pass updates buffers."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(
            *(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(True)) for _ in range(4))
        )

    def forward(self, x, y):
        return nn.functional.mse_loss(self.blocks(x), y)


class Skipping(nn.Module):
    """A float, a bool and an int that the first stage makes are read only by the last."""

    def __init__(self):
        super().__init__()
        self.fixed = nn.Linear(4, 4).requires_grad_(False)
        self.shift = nn.Parameter(torch.randn(1, 4))
        self.a, self.b, self.c, self.d = (nn.Linear(4, 4) for _ in range(4))

    def forward(self, x, extras):
        plain, early = self.fixed(x).transpose(0, 1), self.a(x + self.shift)
        is_positive, largest = early > 0, early.argmax(-1, keepdim=True)
        late = self.d(self.c(self.b(early)) + early) * is_positive + plain.transpose(0, 1) + largest
        return {"loss": ((late - extras["y"] * extras["scale"]) ** 2).mean()}


def skipping_batch(rows, length, seed=0):
    x, y = models.pair(rows, length, seed=seed)
    return {"x": x, "extras": {"y": y, "scale": 2}}


def frozen_start():
    model = models.Stack()
    for part in (model.embed, *model.blocks[:2]):
        part.requires_grad_(False)
    return model


def half_llama():
    """Its rotary frequencies stay in float32."""
    return transformers.AutoModelForCausalLM.from_config(models.llama(2).config, dtype="bfloat16")


MODELS = {
    "t5": (models.t5, models.t5_batch),
    "gpt2": (models.gpt2, models.tokens),
    "llama": (models.llama, models.tokens),
    "half": (half_llama, models.tokens),
    "prefix": (prefix_lm.PrefixLM, prefix_batch),
    "tied": (lambda: models.Stack(tied=True), models.stack_batch),
    "frozen": (frozen_start, models.stack_batch),
    "skipping": (Skipping, skipping_batch),
    "normalised": (Normalised, lambda rows, length, seed=0: models.pair(rows, seed=seed)),
}


def built(name):
    torch.manual_seed(0)
    return MODELS[name][0](), MODELS[name][1]


def exported(folder, name, target, devices=2, **options):
    """Return the builder's path, which names its model, and the plan."""
    model, batch_of = built(name)
    plan = split(model, batch_of(2, 8), folder / "bundle", devices, target=target, **options)
    return autopart.export_to(folder / "bundle", target, folder / f"{name}.py").path, plan


def assert_trains(target, ranks, *builders):
    command = [*torchrun(ranks), "-m", __name__, target, *builders]
    # DeepSpeed's first run compiles an extension.
    status, out, err = finished(*command, timeout=800 if target == "deepspeed" else 200)
    assert not status, "\n".join(line for line in err.splitlines() if "schedules.py:" not in line)
    assert out.count("matches the unsplit model") == ranks * len(builders)


def _updated(model, batch, count, max_norm):
    """Take the unsplit model's step. Where rows affect each other it is accumulated."""
    model.train().zero_grad()
    parts = [batch]
    if isinstance(model, Normalised):
        parts = list(zip(*(tensor.chunk(count) for tensor in batch), strict=True))
    with FixedDraws():
        outputs = [model(**part) if isinstance(part, dict) else model(*part) for part in parts]
        loss = sum(out if isinstance(out, torch.Tensor) else out["loss"] for out in outputs)
        (loss := loss / len(parts)).backward()
    unclipped = copy.deepcopy(gradients(model))
    norm = nn.utils.clip_grad_norm_(model.parameters(), max_norm)
    assert norm > max_norm
    torch.optim.SGD(model.parameters(), lr=1).step()
    return loss.detach(), unclipped, norm


def _assert_together_they_hold(own, model):
    names = [None] * dist.get_world_size()
    dist.all_gather_object(names, list(own))
    assert {name for each in names for name in each} == set(model.state_dict())
    close(own, {name: model.state_dict()[name] for name in own})


def _torch_pipelining(builder, model, batch_of):
    count = builder["MICROBATCHES"] * builder["REPLICAS"]
    pipe = builder["Pipeline"](model.state_dict())
    optimizer = torch.optim.SGD([{"params": pipe.parameters()}], lr=1)
    for seed, (rows, length) in enumerate([(3, 7), (3, 7), (2, 10)]):
        batch = batch_of(rows * count, length, seed)
        close(pipe.eval().loss(batch), reference(model, batch, False)[1])
        loss, expected, norm = _updated(model, batch, count, 0.1)
        optimizer.zero_grad()
        repeats = 1 if isinstance(model, Normalised) else 2  # gradients add up over steps
        for _ in range(repeats):
            with FixedDraws():
                close(pipe.train().step(batch), loss)
        for parameter in pipe.parameters():
            parameter.grad = None if parameter.grad is None else parameter.grad / repeats
        close(gradients(pipe), {name: expected[name] for name in gradients(pipe)})
        close(pipe.clip_grad_norm_(0.1), norm)
        optimizer.step()
        _assert_together_they_hold(pipe.state_dict(), model)
    if count > 1:
        with pytest.raises(ValueError, match="must be equal"):
            pipe.step(batch_of(count + 1, 7))
    with pytest.raises(ValueError, match="different batches"):
        pipe.step(batch_of(count, 7, dist.get_rank()))
    with pytest.raises(ValueError, match="The stages take one of"):
        pipe.step({"other": torch.ones(1)})


def _deepspeed(builder, model, batch_of):
    import deepspeed

    count = builder["MICROBATCHES"] * builder["REPLICAS"]
    assert builder["CONFIG"]["gradient_clipping"] == 0
    module, microbatches = builder["Pipeline"](model.state_dict()), builder["microbatches"]
    optimizer = torch.optim.SGD(module.parameters(), lr=1)
    for seed, (rows, length, max_norm) in enumerate([(3, 7, 0.0), (3, 7, 0.1), (2, 10, 0.1)]):
        if seed < 2:
            config = builder["CONFIG"] | {"gradient_clipping": max_norm}
            engine, *_ = deepspeed.initialize(model=module, optimizer=optimizer, config=config)
        batch = batch_of(rows * count + (not isinstance(model, Normalised)), length, seed)
        evaluated = engine.eval_batch(microbatches(engine, batch, training=False))
        close(evaluated.reshape(()), reference(model, batch, False)[1])
        before = copy.deepcopy(model)
        loss, expected, _ = _updated(model, batch, count, max_norm or 1e-9)
        if not max_norm:  # a step of plain descent, which shows each raw gradient
            for name, parameter in model.named_parameters():
                if expected[name] is not None:
                    parameter.data = before.get_parameter(name).data - expected[name]
        with FixedDraws():
            close(engine.train_batch(microbatches(engine, batch)), loss)
        _assert_together_they_hold(module.original_state_dict(), model)
    folder = Path(builder["BUNDLE"]).with_name("checkpoint")
    engine.save_checkpoint(folder)
    for parameter in module.parameters():
        parameter.data.zero_()
    engine.load_checkpoint(folder)
    _assert_together_they_hold(module.original_state_dict(), model)
    module.activation_checkpoint_interval = 1
    with pytest.raises(ValueError, match="--recompute"):
        microbatches(engine, batch)
    module.activation_checkpoint_interval = 0
    with pytest.raises(ValueError, match="only 1 rows"):
        microbatches(engine, batch_of(1, 7))


def _deepspeed_in_half(builder, model, batch_of):
    import deepspeed

    module, batch = builder["Pipeline"](model.state_dict()), batch_of(9, 8)
    optimizer = torch.optim.SGD(module.parameters(), lr=30)  # so that a step outweighs rounding
    config = builder["CONFIG"] | {"zero_allow_untested_optimizer": True}
    engine, *_ = deepspeed.initialize(model=module, optimizer=optimizer, config=config)
    _, loss, expected = reference(model, batch, True)
    assert float(engine.train_batch(builder["microbatches"](engine, batch))) == pytest.approx(
        float(loss), rel=0.01
    )
    for name, tensor in module.original_state_dict().items():
        found = (model.state_dict()[name].float() - tensor) / 30
        assert (found - expected[name]).norm() < 0.1 * expected[name].norm() + 1e-3, name


if __name__ == "__main__":
    if sys.argv[1] == "deepspeed":
        import deepspeed

        deepspeed.init_distributed("gloo")
    else:
        dist.init_process_group("gloo")
    for path in map(Path, sys.argv[2:]):
        print(f"Trying {path}", file=sys.stderr)
        train = _deepspeed if sys.argv[1] == "deepspeed" else _torch_pipelining
        train = _deepspeed_in_half if path.stem == "half" else train
        train(runpy.run_path(str(path)), *built(path.stem))
        print(f"{path} matches the unsplit model\n", end="", flush=True)
    dist.destroy_process_group()
