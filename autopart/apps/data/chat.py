"""Conversations, as data sets write them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from autopart.apps.data.columns import BadRowError, as_text, unpacked

Message = dict[str, Any]

ASSISTANT = "assistant"
_ROLES = ("system", "developer", "user", ASSISTANT, "tool")
_OTHER_ROLES = {"human": "user", "observation": "tool"}
_OTHER_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model"), ASSISTANT)
_KEYS = (("role", "content"), ("from", "value"))  # OpenAI's, and ShareGPT's


class Conversation(NamedTuple):
    """A message with a `weight` of 0 is not learned."""

    messages: list[Message]
    tools: list[Any] | None = None

    @property
    def learned(self) -> list[int]:
        turns = enumerate(self.messages)
        return [at for at, each in turns if each["role"] == ASSISTANT and each.get("weight") != 0]

    def unanswered(self) -> "Conversation":
        """Return it up to the last message that is not the assistant's own answer."""
        messages = list(self.messages)
        while messages and messages[-1]["role"] == ASSISTANT:
            messages.pop()
        if not messages:
            raise BadRowError("there is nothing for the assistant to answer.")
        return self._replace(messages=messages)

    def answered(self, answer: Sequence[Message]) -> "Conversation":
        """Return it with an answer, which alone is learned."""
        before = [
            each | {"weight": 0} if each["role"] == ASSISTANT else each for each in self.messages
        ]
        return self._replace(messages=[*before, *answer])


def said(role: str, text: str) -> Message:
    return {"role": role, "content": text}


def holds_messages(value: Any) -> bool:
    found = unpacked(value)
    first = found[0] if isinstance(found, list) and found else None
    return isinstance(first, dict) and any(_get(first, role) for role, _ in _KEYS)


def messages_in(column: str, value: Any) -> list[Message]:
    if not isinstance(found := unpacked(value), list):
        raise BadRowError(f"{column!r} must be a list of messages.")
    return [_message(column, each) for each in found]


def _get(fields: Message, name: str) -> Any:
    return fields.get(name) or next((v for k, v in fields.items() if str(k).lower() == name), None)


def _message(column: str, given: Any) -> Message:
    fields = given if isinstance(given, dict) else {}
    keys = next((pair for pair in _KEYS if _get(fields, pair[0])), _KEYS[0])
    role, content = (_get(fields, key) for key in keys)
    if isinstance(content, list):
        content = "".join(_text_of(column, part) for part in content)
    if not isinstance(role, str) or (content is None and not fields.get("tool_calls")):
        raise BadRowError(f"each of {column!r} must have a `role` and a `content`.")
    role = _OTHER_ROLES.get(role := role.strip().lower(), role)
    # Most templates would print any other role as it is, and the model would not know it.
    if role not in _ROLES:
        raise BadRowError(f"the role {role[:40]!r} is none of {', '.join(_ROLES)}.")
    # Parquet gives each message every key that any has.
    others = {k: v for k, v in fields.items() if v is not None and str(k).lower() not in keys}
    if any(fields.get(key) is False for key in ("loss", "train", "training")):
        others["weight"] = 0
    return others | said(role, as_text(column, content))


def _text_of(column: str, part: Any) -> str:
    if not (isinstance(part, dict) and isinstance(part.get("text"), str)):
        raise BadRowError(f"a message in {column!r} has a part that is no text, such as an image.")
    return part["text"]
