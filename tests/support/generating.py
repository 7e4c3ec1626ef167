"""Tiny models whose answers vary in their tokens and lengths, and prompts for them."""

import contextlib
import warnings

import torch
import transformers

import autopart
from autopart import AutopartWarning
from tests.support import parity, zoo
from tests.support.ranks import on_ranks
from tests.support.shared import shared_folder

ENDS = list(range(2, 14))  # so many that answers end at all lengths
WINDOW = 5
SEQ2SEQ = zoo.ARCHITECTURES["seq2seq-lm"].split() + zoo.FURTHER_ARCHITECTURES["seq2seq-lm"].split()


def model_of(name, **changes):
    """Return a seeded model whose next token depends on all that came before."""
    torch.manual_seed(0)
    if name == "whisper":
        return _sharpened(_whisper())
    config = zoo.build("seq2seq-lm" if name in SEQ2SEQ else "causal-lm", name).config
    if getattr(config, "sliding_window", None):
        config.sliding_window = WINDOW
    config.update({"use_cache": True} | changes)
    model = zoo.HEADS["seq2seq-lm" if name in SEQ2SEQ else "causal-lm"].from_config(config)
    model.generation_config.update(eos_token_id=ENDS, pad_token_id=0, forced_eos_token_id=None)
    return _sharpened(model)


def _sharpened(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() > 1:
                parameter.normal_(std=0.3)
    return model.eval()


def _whisper():
    sizes = {"d_model": 32, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "num_mel_bins": 8}
    sizes |= {"encoder_layers": 2, "decoder_layers": 2, "vocab_size": 128}
    sizes |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4}
    sizes |= {"max_source_positions": 10, "max_target_positions": 32}
    tokens = {
        "pad_token_id": 2,
        "bos_token_id": 2,
        "eos_token_id": 2,
        "decoder_start_token_id": 100,
    }
    config = transformers.WhisperConfig(**sizes, **tokens, begin_suppress_tokens=[2])
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(
        **tokens,
        begin_suppress_tokens=[2],
        suppress_tokens=list(range(100, 128)),
        is_multilingual=True,
        lang_to_id={"<|en|>": 101, "<|de|>": 102, "<|fr|>": 103},
        task_to_id={"transcribe": 104, "translate": 105},
        no_timestamps_token_id=127,
    )
    return model


def prompts(model, rows=7, longest=9, seed=0):
    """Return prompts of 1 to `longest` tokens, padded as the model expects."""
    draw = torch.Generator().manual_seed(seed)
    if model.main_input_name == "input_features":
        return {"input_features": torch.randn(rows, 8, 20, generator=draw)}
    lengths = torch.randint(1, longest + 1, (rows, 1), generator=draw)
    lengths[0], lengths[1:2] = longest, 1
    mask = (torch.arange(longest) < lengths).long()
    mask = mask if model.config.is_encoder_decoder else mask.flip(1)
    ids = torch.randint(20, zoo.VOCAB, (rows, longest), generator=draw)
    return {"input_ids": ids * mask, "attention_mask": mask}


def split(model, folder, devices=2, **options):
    """Groups are small, so that prompts wait for room."""
    sizes = {"seq_len": 12, "max_new_tokens": 14, "microbatch_size": 2}
    return parity.split(model, None, folder, devices, generate=True, **sizes | options)


def shared(name, devices=2):
    """Return a model and its bundle, which all tests share."""
    model = model_of(name)
    root = shared_folder(f"generating-{name}-{devices}", lambda at: split(model, at / "b", devices))
    return model, root / "b"


def generated(folder, model, *calls):
    """Return what the ranks give for each call, after checking that they all give the same."""

    def work(pipe):
        return [pipe.generate(**call) for call in calls]

    first, *others = on_ranks(folder, model.state_dict(), work)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
    return first


@contextlib.contextmanager
def with_a_cache():
    """Make it an error to generate without one."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*without a key-value cache", AutopartWarning)
        yield


def assert_generates_alike(folder, model, *calls):
    with with_a_cache():
        found = generated(folder, model, *calls)
    assert_same_answers(found, model, calls)


def assert_same_answers(found, model, calls):
    for own, call in zip(found, calls, strict=True):
        expected = model.generate(**call)
        assert type(own) is type(expected)
        if not isinstance(expected, torch.Tensor):
            expected = {k: v for k, v in expected.items() if k not in ("cache", "past_key_values")}
            own = dict(own)
        settings = {name: each for name, each in call.items() if not torch.is_tensor(each)}
        torch.testing.assert_close(
            own, expected, rtol=1e-3, atol=1e-3, msg=lambda m, s=settings: f"{s}: {m}"
        )


def usual_calls(model):
    batch = prompts(model) | {"max_new_tokens": 12}
    one = prompts(model, rows=1, seed=1) | {"max_new_tokens": 12}
    return batch, batch | {"num_beams": 3}, one


def generate_on(folder, weights, calls, transport):
    """One real rank's work."""
    pipe = autopart.Pipeline(folder, weights, transport=transport)
    return [pipe.generate(**call) for call in calls]
