"""A conversation -> its tokens, and which of them are the assistant's own."""

import bisect
import re
from typing import Any

import jinja2

from autopart.apps.data.chat import ASSISTANT, Conversation, Message, said
from autopart.apps.data.columns import BadRowError, shared_length
from autopart.errors import AutopartError, first_line

_STAND_IN = "\U000f0000"  # a character for private use, in place of an answer


def rendered(tokenizer: Any, talk: Conversation, prompts: bool = False, **options: Any) -> Any:
    """With `prompts`, it ends where the assistant's next turn begins."""
    if not tokenizer.chat_template:
        raise AutopartError(
            "This is read as a chat, and the tokenizer has no chat template. Give one that has "
            "with --tokenizer, such as that of the model's instruction-tuned version."
        )
    settings = {"tokenize": False, "add_generation_prompt": prompts, "tools": talk.tools} | options
    try:
        return tokenizer.apply_chat_template(talk.messages, **settings)
    except (jinja2.TemplateError, ValueError, TypeError, IndexError) as error:
        raise BadRowError(f"the chat template refuses this: {first_line(error)}") from None


def prompt_tokens(tokenizer: Any, talk: Conversation) -> list[int]:
    text = rendered(tokenizer, talk.unanswered(), prompts=True)
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def learned_tokens(tokenizer: Any, talk: Conversation) -> tuple[list[int], list[bool]]:
    """Return the tokens, and for each whether it is part of a turn that is learned."""
    text = rendered(tokenizer, talk)
    found = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    tokens, offsets = found["input_ids"], found["offset_mapping"]
    turns = sum(each["role"] == ASSISTANT for each in talk.messages)
    if re.search(r"\{%-?\s*generation\s*-?%\}", str(tokenizer.chat_template)) and turns == len(
        talk.learned
    ):
        asked = {"tokenize": True, "return_dict": True, "return_assistant_tokens_mask": True}
        marked = rendered(tokenizer, talk, **asked, tokenizer_kwargs={"verbose": False})
        return marked["input_ids"], list(map(bool, marked["assistant_masks"]))
    is_learned, ends = [False] * len(tokens), [end for _, end in offsets]
    for turn in talk.learned:
        start, said_until, closed_at = _span_of(tokenizer, talk, turn, text)
        for at in range(bisect.bisect_right(ends, start), len(tokens)):
            if offsets[at][0] >= said_until and ends[at] > closed_at:
                break
            is_learned[at] = True
    return tokens, is_learned


def _span_of(tokenizer: Any, talk: Conversation, turn: int, text: str) -> tuple[int, int, int]:
    """Return where in `text` a turn starts, where its words end, and where its closing tokens do.

    Many templates write a turn differently once others follow. So a turn is found by what changes
    when a stand-in takes its place, and never by searching for its words.
    """

    def text_of(*messages: Message, prompts: bool = False) -> str:
        return rendered(tokenizer, talk._replace(messages=list(messages)), prompts)

    before, stand_in = talk.messages[:turn], said(ASSISTANT, _STAND_IN)
    calls = {key: talk.messages[turn][key] for key in talk.messages[turn].keys() & {"tool_calls"}}
    try:
        changed = text_of(*before, stand_in, *talk.messages[turn + 1 :])
    except BadRowError:  # a tool's answer may need the call before it
        stand_in |= calls
        changed = text_of(*before, stand_in, *talk.messages[turn + 1 :])
    if changed.count(_STAND_IN) != text.count(_STAND_IN) + 1:
        raise BadRowError(f"the chat template leaves out message {turn + 1}, or repeats it.")
    start = shared_length(text, changed)
    stop = len(text) - shared_length(text[start:][::-1], changed[start:][::-1])
    closing = text_of(*before, stand_in).rpartition(_STAND_IN)[2]
    if before:
        # The model also writes whatever lies between the prompt for its turn and its words.
        prompt = text_of(*before, prompts=True)
        if text.startswith(prompt) and prompt != text_of(*before):
            start = min(start, len(prompt))
    return start, stop, stop + shared_length(text[stop:], closing)
