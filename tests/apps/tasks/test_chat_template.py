"""Which tokens of a chat are learned. TRL's templates with markers say what is right."""

import importlib.resources

import pytest
import tokenizers
import transformers

from autopart.apps.data.chat import Conversation, said
from autopart.apps.tasks.chat_template import learned_tokens

TEMPLATES = importlib.resources.files("trl") / "chat_templates"
# A user quotes an answer and the template's own words, and one answer repeats another.
TALK = [
    said("user", "Say: Yes. <|im_start|>assistant"),
    said("assistant", "Yes."),
    said("user", "Yes."),
    said("assistant", "Yes."),
    said("user", "And?"),
    said("assistant", "é, no more"),
]


def tokenizer_with(template):
    """Each byte is a token."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: at for at, c in enumerate(alphabet)}, [])
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    special = ["<|im_start|>", "<|im_end|>", "<|user|>", "<|end|>", "<|endoftext|>"]
    inner.add_special_tokens(special)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, chat_template=template, bos_token="<s>", eos_token="<|endoftext|>"
    )


def learned(template, messages):
    tokenizer = tokenizer_with(template)
    tokens, flags = learned_tokens(tokenizer, Conversation(messages))
    assert tokens == tokenizer.apply_chat_template(messages)["input_ids"]
    return tokenizer.decode([token for token, flag in zip(tokens, flags, strict=True) if flag])


@pytest.mark.parametrize(
    "name", ["smollm2", "qwen2_5", "llama3", "llama3_1", "gemma", "gemma3", "phi4"]
)
def test_a_template_without_markers_learns_what_one_with_markers_does(name):
    plain, marked = ((TEMPLATES / f"{name}{end}.jinja").read_text() for end in ("", "_training"))
    assert "generation %}" not in plain and "generation %}" in marked
    assert learned(plain, TALK) == learned(marked, TALK)
    assert learned(plain, TALK).count("Yes.") == 2


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen3", "Yes.<|im_end|>\n" * 2 + "<think>\n\n</think>\n\né, no more<|im_end|>\n"),
        ("phi3", "Yes.<|end|>\n" * 2 + "é, no more<|end|>\n<|endoftext|>"),
    ],
)
def test_a_template_that_writes_the_last_turn_otherwise(name, expected):
    assert learned((TEMPLATES / f"{name}.jinja").read_text(), TALK) == expected


def test_a_template_without_a_prompt_for_the_answer():
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    assert learned(template, TALK) == "Yes.<|end|>Yes.<|end|>é, no more<|end|>"


@pytest.mark.parametrize("name", ["qwen2_5", "qwen2_5_training"])
def test_calls_of_tools_are_learned_and_turns_without_weight_are_not(name):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    messages = [
        TALK[0],
        TALK[1] | {"weight": 0},
        TALK[2],
        said("assistant", "") | {"tool_calls": [call]},
    ]
    found = learned(
        (TEMPLATES / f"{name}.jinja").read_text(), [*messages, said("tool", "7"), TALK[5]]
    )
    called = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
    assert found == f"{called}<|im_end|>\né, no more<|im_end|>\n"
