"""Transformers' arguments, against the original's `generate`."""

import collections

import pytest
import torch
import transformers

from autopart.errors import InputError, UncapturedCall
from tests.support import generating, texts
from tests.support.ranks import on_ranks

SCORES = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
SETTINGS = [
    {"repetition_penalty": 1.7, "no_repeat_ngram_size": 2},
    {"min_new_tokens": 5, "bad_words_ids": [[122], [23, 44]], "forced_eos_token_id": 2},
    {"encoder_repetition_penalty": 2.0, "sequence_bias": [[[30], 3.0]], "suppress_tokens": [62]},
    {"encoder_no_repeat_ngram_size": 1, "exponential_decay_length_penalty": (2, 1.5)},
    {"eos_token_id": [127], "pad_token_id": 1},
    {"return_dict_in_generate": True},
    SCORES,
    {"num_beams": 2, "repetition_penalty": 1.5, "pad_token_id": 1},
    {"num_beams": 3, "num_return_sequences": 2, "length_penalty": 2.0, "early_stopping": "never"},
    {"num_beams": 3, "length_penalty": -0.5, "early_stopping": True, "no_repeat_ngram_size": 2},
    {"num_beams": 2, "num_return_sequences": 2} | SCORES,
    {"num_beams": 2, "encoder_repetition_penalty": 1.5},
    {"prefix_allowed_tokens_fn": lambda row, _: [2, 20 + row, 40 + row]},
    {"prefix_allowed_tokens_fn": lambda row, _: [2, 20 + row, 40 + row], "num_beams": 2},
]


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_settings(name):
    model, folder = generating.shared(name)
    batch = generating.prompts(model) | {"max_new_tokens": 10}
    generating.assert_generates_alike(folder, model, *(batch | each for each in SETTINGS))


@pytest.mark.parametrize("name", ["mistral", "t5"])
def test_many_prompts_take_turns_in_small_groups(name):
    """Rows join at all ages, so the columns are moved both ways, also those of a window."""
    model, folder = generating.shared(name)
    batch = generating.prompts(model, 40, 12, seed=3) | {"max_new_tokens": 14}
    new = model.generate(**batch)[:, -14:]
    assert len(set((new != 0).sum(1).tolist())) > 4
    generating.assert_generates_alike(folder, model, batch)


def test_other_forms_of_prompt():
    model, folder = generating.shared("llama")
    batch = generating.prompts(model) | {"max_new_tokens": 6}
    ids, mask = batch["input_ids"], batch["attention_mask"]
    with_holes = mask * (torch.arange(9) != 6)
    generating.assert_generates_alike(
        folder,
        model,
        batch | {"input_ids": ids.flip(1), "attention_mask": mask.flip(1)},
        batch | {"attention_mask": with_holes.bool()},
        batch | {"position_ids": 2 * torch.arange(9).expand(7, 9)},
        {"inputs": ids[:1], "max_length": 13},
        {"input_ids": ids[:2, -1:], "max_new_tokens": 1},
        {"max_new_tokens": 3},
        batch | {"input_ids": ids.int()},
        batch | {"stopping_criteria": [transformers.MaxLengthCriteria(18)]},
    )


def test_an_encoder_decoders_own_prompt():
    model, folder = generating.shared("t5")
    start = torch.tensor([[0, 0, 50], [0, 60, 70]]).repeat(2, 1)
    batch = generating.prompts(model, 4) | {"decoder_input_ids": start, "max_new_tokens": 6}
    masked = batch | {"decoder_attention_mask": torch.tensor([[0, 1, 1], [1, 1, 1]]).repeat(2, 1)}
    others = masked | {"num_beams": 2}, masked | SCORES
    generating.assert_generates_alike(folder, model, batch, masked, *others)


def test_whispers_own_arguments():
    model, folder = generating.shared("whisper")
    batch = generating.prompts(model, 3) | {"max_new_tokens": 6}
    told = batch | {"language": ["en", "de", "fr"], "task": "translate"}
    generating.assert_generates_alike(
        folder, model, told, told | {"prompt_ids": torch.tensor([106, 7])}
    )


def test_stop_strings():
    model, folder = generating.shared("gpt2")
    batch = generating.prompts(model) | {
        "max_new_tokens": 10,
        "suppress_tokens": list(range(35, 128)),
    }
    batch["input_ids"] %= 35
    tokenizer = texts.tokenizer("$A")
    tokenizer.add_tokens(["abcdef"])  # the criterion finds each token's text by way of this one
    batch |= {"tokenizer": tokenizer, "eos_token_id": 2}
    whole = model.generate(**batch)
    stopping = batch | {"stop_strings": tokenizer.convert_ids_to_tokens(whole[:2, 11].tolist())}
    assert not model.generate(**stopping).equal(whole)
    generating.assert_generates_alike(folder, model, stopping, stopping | {"num_beams": 2})


class Counting:
    """As a processor or a criterion, it goes by its calls so far and by the number of each row."""

    def __init__(self):
        self.calls = 0

    def favour(self, tokens, scores):
        self.calls += 1
        rows = torch.arange(len(tokens))
        return scores.index_put((rows, 20 + rows + self.calls), scores.amax(1) + (rows % 2) - 0.5)

    def stop(self, tokens, scores):
        self.calls += 1
        return (torch.arange(len(tokens)) % 5 < self.calls // 2) & (tokens[:, -2] > 0)


@pytest.mark.parametrize("more", [{}, {"num_beams": 2}, {"eos_token_id": None}])
def test_a_users_own_rules_are_called_as_transformers_calls_them(more):
    model, folder = generating.shared("gpt2")
    batch = generating.prompts(model) | {"max_new_tokens": 12} | more

    def calls():
        processor = {"logits_processor": [Counting().favour]}
        criterion = {"stopping_criteria": [Counting().stop]}
        return batch | processor, batch | criterion

    found = on_ranks(folder, model.state_dict(), lambda p: [p.generate(**c) for c in calls()])
    generating.assert_same_answers(found[0], model, calls())


class Recorder:
    def __init__(self):
        self.seen = []

    def put(self, tokens):
        self.seen.append(tokens.tolist())

    def end(self):
        self.seen.append("end")


@pytest.mark.parametrize("rank", [0, 1])
def test_the_rank_that_passes_a_streamer_gets_it(rank):
    model, folder = generating.shared("gpt2")
    batch, expected, found = (
        generating.prompts(model) | {"max_new_tokens": 8},
        Recorder(),
        Recorder(),
    )
    model.generate(**batch, streamer=expected)
    on_ranks(
        folder,
        model.state_dict(),
        lambda pipe: pipe.generate(**batch, streamer=found if pipe.rank == rank else None),
    )
    assert found.seen == expected.seen


def test_samples_follow_the_processed_distribution():
    model, folder = generating.shared("gpt2")
    settings = {
        "do_sample": True,
        "temperature": 2.0,
        "top_k": 6,
        "top_p": 0.9,
        "max_new_tokens": 1,
    }
    call = generating.prompts(model, 1) | settings
    expected = model.generate(**call, **SCORES).scores[0][0].softmax(0)
    torch.manual_seed(0)
    (drawn,) = generating.generated(folder, model, call | {"num_return_sequences": 600})
    counts = collections.Counter(drawn[:, -1].tolist())
    assert set(counts) == set(expected.nonzero()[:, 0].tolist()) and len(counts) > 2
    assert all(abs(count / 600 - expected[token]) < 0.06 for token, count in counts.items())


def test_the_generation_config_can_be_given_or_changed():
    model, folder = generating.shared("gpt2")
    batch, settings = generating.prompts(model), {"max_new_tokens": 5, "repetition_penalty": 3.0}
    expected = model.generate(**batch, **settings)

    def work(pipe):
        given = pipe.generate(**batch, generation_config=transformers.GenerationConfig(**settings))
        pipe.generation_config.update(**settings)
        return given.equal(expected), pipe.generate(**batch).equal(expected)

    assert on_ranks(folder, model.state_dict(), work) == [(True, True)] * 2


def test_all_ranks_raise_a_mistake_and_can_go_on():
    model, folder = generating.shared("gpt2")
    batch = generating.prompts(model) | {"max_new_tokens": 4}
    ids = batch["input_ids"]

    def failing(tokens, scores):
        return 1 / (tokens.shape[1] - 11) and torch.zeros(len(tokens), dtype=torch.bool)

    mistakes = [
        (generating.prompts(model, 3, 23), InputError, "has 23 tokens and may get 4 more.*for 26"),
        ({"max_new_tokens": 18}, InputError, "ask for fewer new tokens"),
        ({"temprature": 2}, ValueError, "temprature"),
        ({"token_type_ids": ids}, UncapturedCall, "`token_type_ids`"),
        ({"output_attentions": True}, UncapturedCall, "`output_attentions`"),
        ({"guidance_scale": 2.0}, UncapturedCall, "guidance"),
        ({"input_ids": ids + 128}, InputError, "token 128, and the model knows 128"),
        ({"attention_mask": ids[:, 1:]}, InputError, "attention_mask"),
        ({"input_ids": ids.float()}, InputError, "whole numbers"),
        ({"stopping_criteria": [failing]}, ZeroDivisionError, "division"),
    ]

    def work(pipe):
        for change, kind, words in mistakes:
            with pytest.raises(kind, match=words):
                pipe.generate(**batch | change)
        with pytest.raises(InputError, match="different batches"):
            pipe.generate(**batch | {"input_ids": ids + pipe.rank})
        with pytest.raises(InputError, match="made with --generate"):
            pipe.predict({"input_ids": ids})
        return pipe.generate(**batch)

    assert all(
        each.equal(model.generate(**batch)) for each in on_ranks(folder, model.state_dict(), work)
    )
