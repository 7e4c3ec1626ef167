"""A conversation -> the tokens from which a chat model answers."""

from typing import Any

import jinja2

from autopart.apps.data.columns import BadRowError
from autopart.errors import first_line

Messages = list[dict[str, Any]]
_ROLES = ("system", "developer", "user", "assistant", "tool")


class Conversation(str):
    """A cell that holds messages. As a text it is what the last one says."""

    messages: Messages

    @classmethod
    def of(cls, column: str, value: Any) -> "Conversation":
        """Take the messages up to the last that is not the assistant's own answer."""
        messages = list(value) if isinstance(value, list) else [value]
        for each in messages:
            fields = each if isinstance(each, dict) else {}
            if not all(isinstance(fields.get(key), str) for key in ("role", "content")):
                raise BadRowError(
                    f"each of {column!r} must have a `role` and a `content`, as text."
                )
        messages = [each | {"role": each["role"].strip().lower()} for each in messages]
        # Most templates would print any other role as it is, and the model would not know it.
        for role in (each["role"] for each in messages if each["role"] not in _ROLES):
            raise BadRowError(f"the role {role[:40]!r} is none of {', '.join(_ROLES)}.")
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
        if not messages:
            raise BadRowError(f"{column!r} has nothing for the assistant to answer.")
        found = cls(messages[-1]["content"])
        found.messages = messages
        return found


def chat_tokens(tokenizer: Any, messages: Messages) -> list[int]:
    if not tokenizer.chat_template:
        raise BadRowError(
            "the tokenizer has no chat template. Give plain text, or another --tokenizer."
        )
    try:
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    except (jinja2.TemplateError, ValueError, TypeError) as error:
        raise BadRowError(f"the chat template refuses this: {first_line(error)}") from None
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
