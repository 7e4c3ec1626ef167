"""Generating with weights that were placed for training, and without a cache."""

import peft
import pytest
import torch
import transformers

import autopart
from autopart import AutopartWarning
from tests.support import generating, parity, zoo
from tests.support.ranks import on_ranks

slow = pytest.mark.end_to_end
NO_CACHE = "without a key-value cache"


def for_training(model, folder, devices=2, **options):
    task = "seq2seq-lm" if model.config.is_encoder_decoder else "causal-lm"
    batch = zoo.batch(task, 2, 12, 0)
    parity.split(model, batch, folder, devices, microbatches=4, **options)
    return batch


def small(name):
    counts = {"gpt2": {"n_layer": 2}, "t5": {"num_layers": 2, "num_decoder_layers": 2}}
    return generating.model_of(name, **counts.get(name, {"num_hidden_layers": 2}))


@slow
def test_a_training_bundle_generates_with_its_latest_weights(tmp_path):
    model = generating.model_of("llama", num_hidden_layers=2, tie_word_embeddings=True)
    batch, call = for_training(model, tmp_path), generating.usual_calls(model)[0]

    def trained(holder, step):
        optimizer, found = torch.optim.SGD(holder.train().parameters(), 0.5), []
        for _ in range(2):
            found.append(holder.generate(**call))
            optimizer.zero_grad()
            step(batch)
            optimizer.step()
        assert holder.training
        return found

    with generating.with_a_cache():
        found = on_ranks(tmp_path, model.state_dict(), lambda pipe: trained(pipe, pipe.step))
    expected = trained(model, lambda batch: model(**batch).loss.backward())
    assert not expected[0].equal(expected[1])
    torch.testing.assert_close(found, [expected] * 2)


@slow
@pytest.mark.parametrize(
    ("name", "devices", "options"),
    [
        ("t5", 2, {"schedule": "interleaved"}),
        ("gpt2", 2, {"schedule": "zb-v"}),
        ("t5", 3, {"cut_before": ["decoder.block.1.layer.1.EncDecAttention.v"]}),
        ("llama", 3, {"cut_before": ["model.layers.0.self_attn.v_proj"]}),
    ],
)
def test_any_placement(name, devices, options, tmp_path):
    for_training(model := small(name), tmp_path, devices, **options)
    generating.assert_generates_alike(tmp_path, model, *generating.usual_calls(model))


@slow
def test_samples_are_the_same_whatever_the_split(tmp_path):
    model, folder = generating.shared("gpt2")
    generating.split(model, tmp_path / "three", 3, microbatch_size=3, microbatches=1)
    for_training(model, tmp_path / "replicas", 4, replicas=2)
    batch = generating.prompts(model) | {"max_new_tokens": 8, "do_sample": True, "top_p": 0.95}

    def drawn(folder, seed=0, **more):
        torch.manual_seed(seed)
        return generating.generated(folder, model, batch | more)[0]

    for more in ({}, {"num_beams": 2}):
        expected = drawn(folder, **more)
        assert all(drawn(tmp_path / each, **more).equal(expected) for each in ("three", "replicas"))
    assert drawn(folder, return_dict_in_generate=True, output_scores=True).sequences.equal(
        drawn(folder)
    )
    assert not drawn(folder, 1).equal(drawn(folder))


@pytest.mark.parametrize(("name", "devices"), [("gpt2", 2), pytest.param("t5", 4, marks=slow)])
def test_replicas_of_a_bundle_for_generation(name, devices, tmp_path):
    generating.split(model := generating.model_of(name), tmp_path, devices, replicas=2)
    generating.assert_generates_alike(tmp_path, model, *generating.usual_calls(model))


def test_only_sampling_moves_the_global_generator():
    model, folder = generating.shared("gpt2")
    batch, before = generating.prompts(model) | {"max_new_tokens": 4}, torch.get_rng_state()
    generating.generated(folder, model, batch)
    assert torch.get_rng_state().equal(before)
    sampling = batch | {"do_sample": True}
    first, second = generating.generated(folder, model, sampling, sampling)
    torch.set_rng_state(before)
    assert generating.generated(folder, model, sampling)[0].equal(first) and not first.equal(second)


@slow
def test_an_adapter(tmp_path):
    config = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(small("llama"), config).eval()
    for_training(model, tmp_path / "training")
    generating.split(model, tmp_path / "generation")
    for name in ("training", "generation"):
        generating.assert_generates_alike(tmp_path / name, model, *generating.usual_calls(model))


@slow
def test_one_replicas_mistake_is_raised_by_all(tmp_path):
    for_training(model := small("gpt2"), tmp_path, replicas=2)
    call = generating.prompts(model, 1) | {"max_new_tokens": 3}

    def work(pipe):
        with pytest.raises(ValueError, match="5000"):
            pipe.generate(**call, bad_words_ids=[[5000]])
        return pipe.generate(**call)

    assert all(
        t.equal(model.generate(**call)) for t in on_ranks(tmp_path, model.state_dict(), work)
    )


def test_a_class_with_its_own_generate_is_refused(tmp_path):
    class Terse(transformers.GPT2LMHeadModel):
        def generate(self, *args, **arguments):
            return super().generate(*args, no_repeat_ngram_size=1, **arguments)

    with pytest.raises(autopart.AutopartError, match="Terse has its own `generate`"):
        generating.split(Terse(small("gpt2").config), tmp_path)


@slow
def test_under_prompt_tuning_the_padding_counts_as_in_the_original(tmp_path):
    config = peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM")
    for_training(model := peft.get_peft_model(small("gpt2"), config).eval(), tmp_path)
    assert_falls_back(tmp_path, model, "")


def assert_falls_back(folder, model, reason):
    calls = [call | {"max_new_tokens": 4} for call in generating.usual_calls(model)]
    with pytest.warns(AutopartWarning, match=f"{NO_CACHE}.*{reason}"):
        found = generating.generated(folder, model, *calls)
    generating.assert_same_answers(found, model, calls)


def test_a_model_without_keys_and_values_falls_back(tmp_path):
    model = generating.model_of("openai-gpt", n_layer=2)
    with pytest.warns(AutopartWarning, match=f"{NO_CACHE}.*takes no key-value cache"):
        plan = generating.split(model, tmp_path)
    assert plan.inference and not plan.generation
    call = generating.prompts(model, 1) | {"max_new_tokens": 5}
    with pytest.warns(AutopartWarning, match=NO_CACHE):
        found = generating.generated(tmp_path, model, call, call | {"num_beams": 2})
    generating.assert_same_answers(found, model, [call, call | {"num_beams": 2}])


@slow
@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_a_hook_that_the_config_does_not_tell_of_is_not_lost(name, tmp_path):
    model = small(name)
    model.lm_head.register_forward_pre_hook(lambda _, args: (args[0].flip(-1),))
    for_training(model, tmp_path)
    assert_falls_back(tmp_path, model, "do not compute what a model built from its config does")


@slow
def test_positions_that_depend_on_the_batch_get_no_cache(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = generating.model_of("llama", num_hidden_layers=2, rope_parameters=rope)
    with pytest.warns(AutopartWarning, match=NO_CACHE):
        generating.split(model, tmp_path)
    assert_falls_back(tmp_path, model, "")


def test_parallelize():
    model = small("gpt2")
    spread = autopart.parallelize(
        model, zoo.batch("causal-lm", 2, 12, 0), ["cpu", "cpu"], **parity.ESTIMATED
    )
    calls = generating.usual_calls(model)
    with generating.with_a_cache():
        generating.assert_same_answers([spread.train().generate(**c) for c in calls], model, calls)
        assert spread.training
        for each in (model, spread):
            each.transformer.wpe.weight.data.mul_(3)
            each.transformer.ln_f.register_forward_hook(lambda _, __, output: output.flip(-1))
        generating.assert_same_answers([spread.generate(**calls[0])], model, calls[:1])
    typed = calls[0] | {"token_type_ids": calls[0]["input_ids"] % 2, "max_new_tokens": 3}
    with pytest.warns(AutopartWarning, match=f"{NO_CACHE}.*token_type_ids"):
        generating.assert_same_answers([spread.generate(**typed)], model, [typed])
    with pytest.raises(autopart.AutopartError, match="cannot generate with `inputs_embeds`"):
        spread.generate(inputs_embeds=torch.randn(2, 3, 32))


@slow
def test_predict_with_generate(tmp_path):
    model, batch = small("t5"), zoo.batch("seq2seq-lm", 6, 12, 0)
    rows = [{name: each[row] for name, each in batch.items()} for row in range(6)]
    arguments = transformers.Seq2SeqTrainingArguments(
        tmp_path, predict_with_generate=True, generation_max_length=9, use_cpu=True, report_to=[]
    )
    spread = autopart.parallelize(model, batch, ["cpu", "cpu"], **parity.ESTIMATED)
    with generating.with_a_cache():
        found, expected = (
            transformers.Seq2SeqTrainer(m, arguments).predict(rows) for m in (spread, model)
        )
    assert (found.predictions == expected.predictions).all()
    assert found.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"])
