"""The usual shapes of data for models that write text: a prompt, and perhaps what follows it.

A row's cells are a text, a text and its target, or a `Conversation`.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from autopart.apps.data import columns, shapes
from autopart.apps.data.chat import ASSISTANT, Conversation, holds_messages, messages_in, said
from autopart.apps.data.columns import BadRowError, Record, as_list, as_text, folded, is_empty
from autopart.apps.data.lookup import INPUT, NAME_EACH_INPUT, TARGET, Lookup, Shape

UNANSWERABLE = "unanswerable"
_NATURAL_PAIRS = {"prompt": ("completion", "response"), "input": ("output",), "source": ("target",)}
_REQUESTS = ("instruction", "question", "query", "problem")  # that a chat model is asked
_OR_NONE = f"Name the answer with {TARGET}, or learn only the input with --no-target."


class _Prompt(NamedTuple):
    name: str
    columns: list[str]
    text: Callable[[Record], str] | None  # or None if its first column holds messages
    optional: Sequence[str] = ()
    suits_chat: bool = False  # so that a chat model gets it as a user's message


def prompts(found: Lookup, is_causal: bool, has_template: bool) -> Shape:
    """Recognise a table for a causal model, or else for an encoder-decoder."""
    pair = _preference_columns(found)
    target = "" if pair else _target(found, is_causal)
    prompt = _prompt(found, target, is_causal, has_pair=bool(pair))
    chat = found.options.chat
    may_be_chat = chat is None and has_template and is_causal  # as the data suggests
    as_chat = bool(chat) or (may_be_chat and prompt.suits_chat)
    if may_be_chat and not found.with_target:
        answers = found.all([*columns.TARGETS, "chosen"])  # which `train` has learned as a chat
        as_chat |= any(_holds_messages(found, name) for name in answers)
    as_chat |= not prompt.text or any(_holds_messages(found, c) for c in (target, *pair) if c)
    if as_chat and not is_causal and found.with_target:
        raise found.table.mistake(
            "an encoder-decoder cannot learn a chat. Give a source and a target."
        )
    if as_chat and chat is False:
        raise found.table.mistake(
            "this holds messages, which need a template. Leave out --no-chat."
        )
    is_plain = prompt.name == "plain text" and not (target or pair or as_chat)
    system = [] if is_plain else found.all(columns.SYSTEM)[:1]
    tools = found.all(["tools"])[:1] if as_chat else []
    asked = functools.partial(_asked, prompt, as_chat, system, tools, found.options.prefix or "")
    inputs, optional = [*system, *prompt.columns, *tools], [*system, *prompt.optional, *tools]
    how = ", as chat" if as_chat and prompt.text and prompt.columns else ""
    if pair:
        compared = functools.partial(_compared, asked, pair, is_causal)
        name = f"preference pairs{how}"
        shape = Shape(name, inputs, pair, compared, optional, is_preference=True)
    else:
        name = "prompts with answers" if target and prompt.name == "plain text" else prompt.name
        shape = Shape(
            name + how, inputs, [target] if target else [], lambda r: [asked(r)], optional
        )
        if target:
            shape = _with_target(found, prompt, shape, asked)
        else:
            shape = _without_target(found, prompt, shape, is_causal)
    is_request = any(folded(name) in _REQUESTS for name in prompt.columns)
    if is_request and may_be_chat and not as_chat:
        doubt = "The chat template is not applied to these columns. Add --chat, or else --no-chat."
        shape = dataclasses.replace(shape, warning=f"{shape.warning} {doubt}".strip())
    return found.weighed(shape) if prompt.text else shape


def _holds_messages(found: Lookup, name: str) -> bool:
    return name in found.columns and holds_messages(found.columns[name].sample)


def _chat_column(found: Lookup) -> str:
    named = found.all(columns.CHATS[:2], columns.CHATS)
    lists = [name for name in named if isinstance(found.columns[name].sample, list)]
    usual = [name for name in named if name in lists or _holds_messages(found, name)]
    return found.one(usual, INPUT, columns.CHATS) if usual else ""


def _is_answered(found: Lookup, name: str) -> bool:
    try:
        return messages_in(name, found.columns[name].sample)[-1]["role"] == ASSISTANT
    except BadRowError:
        return True  # the row's own check names its line


def _preference_columns(found: Lookup) -> list[str]:
    def side(name: str) -> str:
        usual = [name + end for end in ("", "_response", ".content", ".value")]
        return found.optional(usual, flag=TARGET)

    if rejected := found.options.rejected_column:
        better = found.target or side("chosen") or found.one([], TARGET, ["chosen"])
        return [better, found.named(rejected, "--rejected-column")]
    if found.target or not found.with_target or not all(pair := [side("chosen"), side("rejected")]):
        return []
    chat = "" if found.inputs else _chat_column(found)
    if any(_holds_messages(found, name) and _is_answered(found, name) for name in found.inputs):
        return []
    if chat and _is_answered(found, chat):
        raise found.ask(
            [chat, *pair],
            f"To learn the first, give {INPUT} {chat}. To learn the preferences, give "
            f"--rejected-column {pair[1]}.",
        )
    return pair


def _translations(found: Lookup) -> list[str]:
    return [name for name in found.columns if folded(name).startswith("translation.")]


def _target(found: Lookup, is_causal: bool) -> str:
    if found.target or not found.with_target:
        return found.target or ""
    for name in found.inputs[:1] or filter(None, [_chat_column(found)]):
        if _holds_messages(found, name) and _is_answered(found, name):
            rivals = [*found.all(["prompt", "instruction"]), *found.all(columns.TARGETS)]
            if rivals[1:] and not found.inputs:
                raise found.ask([name, *rivals], f"Choose one with {INPUT}.")
            return ""
    if is_causal and len(found.inputs) == 1 and not (_asks(found.inputs[0]) or found.numbered()):
        if not _translations(found):  # the user has named a text, which may be whole by itself
            return found.optional(columns.TARGETS, flag=TARGET)
    elif found.all(["context", "passage", "paragraph"]) or found.inputs[1:]:
        for answers in found.all(["answers", "answers.text"]):
            return answers
    target = found.optional(columns.TARGETS, columns.FURTHER_TARGETS, flag=TARGET)
    for name in found.all(["label"]) if target else ():
        if str(found.columns[name].sample).lower() in ("true", "false", "0", "1"):
            remedy = f"If every answer is to be learned, give {TARGET} {target}."
            raise found.ask([target, name], f"That may mark bad answers. {remedy}")
    for unnamed in (found.numbered(), _translations(found)):
        free = [name for name in unnamed if name not in found.inputs]
        if not target and len(free) == (1 if found.inputs else 2):
            target = free[-1]
    if not target and (not is_causal or (found.pair() and not found.inputs)):
        target = found.optional(columns.LABELS, columns.FURTHER_LABELS, flag=TARGET)
    return target or (
        "" if is_causal or _chat_column(found) else found.one([], TARGET, columns.TARGETS)
    )


def _prompt(found: Lookup, target: str, is_causal: bool, has_pair: bool) -> _Prompt:
    if found.inputs[1:]:
        return _with_names("named fields", found.inputs)
    if found.inputs:
        return _single(found, found.inputs[0])
    chat = _chat_column(found)
    if chat and _prefers_chat(found, chat, has_target=bool(target) or has_pair):
        return _Prompt("conversations", [chat], None)
    question, context = found.optional(["question"]), found.optional(["context"])
    if question and (choices := found.all(["choices", "options", "choices.text"])):
        raise found.ask([question, *choices], NAME_EACH_INPUT)
    if question and context:
        return _with_names("questions with contexts", [question, context])._replace(suits_chat=True)
    if instruction := found.optional(["instruction"]):
        more = found.all(["input", "context"])
        return _Prompt(
            "instructions", [instruction, *more], _joined([instruction, *more]), more, True
        )
    if pair := found.pair():
        # T5 has learned MNLI with the hypothesis first.
        return _with_names("pairs of texts", pair[::-1] if folded(pair[0]) == "premise" else pair)
    for unnamed in (found.numbered(), _translations(found)):
        if free := [name for name in unnamed if name != target]:
            return _single(found, found.one(free, INPUT, free))
    if has_pair and not found.all(columns.INPUTS + columns.FURTHER_INPUTS):
        return _Prompt("", [], _joined([]))
    single = _single(found, _usual_input(found, target, is_causal))
    if context and single.text and (target or not found.with_target) and _asks(single.columns[0]):
        both = [*single.columns, context]
        return single._replace(columns=both, text=_joined(both), optional=[context])
    return single


def _prefers_chat(found: Lookup, chat: str, has_target: bool) -> bool:
    if found.with_target and found.options.chat is not False:
        return not (has_target and _is_answered(found, chat))
    return bool(found.options.chat) or not found.all(columns.INPUTS)


def _asks(name: str) -> bool:
    return folded(name) in ("prompt", "input", "inputs", *_REQUESTS)


def _usual_input(found: Lookup, target: str, is_causal: bool) -> str:
    usual, further = found.all(columns.INPUTS + columns.SOURCE), found.all(columns.FURTHER_INPUTS)
    natural = [name for name in usual if folded(target) in _NATURAL_PAIRS.get(folded(name), ())]
    others = {folded(name) for name in usual if name not in natural}
    if natural and others <= ({"source"} if folded(target) == "target" else {"text", "source"}):
        return natural[0]
    if folded(target) in map(folded, columns.FURTHER_TARGETS) and (
        both := found.all(columns.INPUTS)
    ):
        if further:
            raise found.ask([*both, *further], f"Choose one with {INPUT}.")
        if is_causal and not found.target and not _asks(both[0]):
            raise found.ask([both[0], target], _OR_NONE)
    return shapes.one_input(found, target)


def _single(found: Lookup, name: str) -> _Prompt:
    if _holds_messages(found, name):
        return _Prompt("conversations", [name], None)
    suits_chat = folded(name) in _REQUESTS
    return _Prompt("plain text", [name], _joined([name]), (), suits_chat and not found.inputs)


def _joined(names: Sequence[str]) -> Callable[[Record], str]:
    def text(record: Record) -> str:
        return "\n\n".join(filter(str.strip, (as_text(name, record.get(name)) for name in names)))

    return text


def _with_names(shape: str, names: list[str]) -> _Prompt:
    """As T5 has learned GLUE and SQuAD: `question: ... context: ...`."""

    def shown(name: str, value: Any) -> str:
        items = value if isinstance(value, list) else [value]
        return f"{name.lower()}: {', '.join(as_text(name, each) for each in items)}"

    return _Prompt(shape, names, lambda record: " ".join(shown(n, record[n]) for n in names))


def _asked(
    prompt: _Prompt, as_chat: bool, system: list[str], tools: list[str], prefix: str, record: Record
) -> str | Conversation:
    """A conversation gets the prefix here. A text gets it as it is tokenized."""
    instructions = _joined(system)(record)
    if not as_chat:
        assert prompt.text is not None
        return "\n\n".join(filter(None, [instructions, prompt.text(record)]))
    if prompt.text:
        messages = [said("user", prompt.text(record))] if prompt.columns else []
    else:
        messages = messages_in(prompt.columns[0], record[prompt.columns[0]])
    if prefix:
        messages = [
            m | {"content": prefix + m["content"]} if m["role"] == "user" else m for m in messages
        ]
    if instructions and not any(each["role"] == "system" for each in messages):
        messages = [said("system", instructions), *messages]
    offered = [as_list(name, record[name]) for name in tools if not is_empty(record.get(name))]
    return Conversation(messages, offered[0] if offered else None)


def _without_target(found: Lookup, prompt: _Prompt, shape: Shape, is_causal: bool) -> Shape:
    first = prompt.columns[0]
    if not found.with_target:
        if prompt.text and not found.inputs and (chat := _chat_column(found)):
            note = f"{first!r} is read, and not {chat!r}. For those, add --chat."
            return dataclasses.replace(shape, warning=note if found.options.chat is None else "")
        return shape
    if prompt.text and not found.inputs:
        if prompt.name != "plain text" or prompt.suits_chat:
            raise found.table.mistake(
                f"there is no column with the answers to {first!r}. {_OR_NONE}"
            )
        if _asks(first) or folded(first) == "source":
            found.check_no_rival(first, shape.used, _OR_NONE)
    return shape


def _answered(prompt: str | Conversation, column: str, answer: Any) -> list[Any]:
    if isinstance(prompt, str):
        return [prompt, as_text(column, answer)]
    if not holds_messages(answer):
        return [prompt.answered([said(ASSISTANT, as_text(column, answer))])]
    messages = messages_in(column, answer)
    if messages[0]["role"] == ASSISTANT:
        return [prompt.answered(messages)]
    # It repeats the prompt.
    system = [
        each for each in prompt.messages[:1] if each["role"] == "system" != messages[0]["role"]
    ]
    return [prompt._replace(messages=[*system, *messages[:-1]]).answered(messages[-1:])]


def _with_target(
    found: Lookup, prompt: _Prompt, shape: Shape, asked: Callable[[Record], str | Conversation]
) -> Shape:
    (target,) = shape.targets
    if folded(target).split(".")[0] == "answers":
        parts = shapes.answer_columns(found)

        def answers(record: Record) -> list[str]:
            return [text for text, _ in shapes.answers_in(parts, record)] or [UNANSWERABLE]

        return dataclasses.replace(
            shape,
            targets=parts,
            cells=lambda record: _answered(asked(record), target, answers(record)[0]),
            optional=[*shape.optional, *parts],
            answers=answers,
        )
    has_classes = target in found.table.reading.classes or folded(target) in map(
        folded, {*columns.LABELS, *columns.FURTHER_LABELS} - {"target"}
    )

    def cells(record: Record) -> list[Any]:
        value = record[target]
        value = round(value, 4) if has_classes and isinstance(value, float) else value
        return _answered(asked(record), target, value)

    warning = _doubt(found, prompt, target)
    return dataclasses.replace(shape, cells=cells, has_classes=has_classes, warning=warning)


def _doubt(found: Lookup, prompt: _Prompt, target: str) -> str:
    source = prompt.columns[-1]
    if target in _translations(found) and not (found.inputs or found.target):
        return f"{source!r} is translated to {target!r}. For the other way, give {INPUT} {target}."
    records = map(found.table.record, range(min(len(found.table), 100)))
    texts = [(record.get(source), record.get(target)) for record in records]
    ends = [
        # A formatted text may close with an end token.
        re.sub(r"(\s*<[^<>\s]+>)*\s*$", "", text[-len(end) - 50 :]).endswith(end.strip())
        for text, end in texts
        if isinstance(text, str) and isinstance(end, str) and end.strip() and text != end
    ]
    if not ends or sum(ends) <= len(ends) / 2:
        return ""
    return (
        f"{source!r} already ends with {target!r}, which is appended again. "
        f"To learn {source!r} as it is, add --no-target."
    )


def _compared(
    asked: Callable[[Record], str | Conversation], pair: list[str], is_causal: bool, record: Record
) -> list[Any]:
    prompt, answers = asked(record), [record[name] for name in pair]
    if answers[0] == answers[1]:
        raise BadRowError(f"{pair[0]!r} and {pair[1]!r} are the same.")
    if prompt == "":  # both hold it, as far as they agree
        texts = [as_text(name, record[name]) for name in pair]
        shared = re.match(r".*\S(?=\s)", texts[0][: columns.shared_length(*texts)], re.DOTALL)
        if not (shared and is_causal):
            raise BadRowError(f"there is no prompt. Name its column with {INPUT}.")
        prompt, answers = shared[0], [text[shared.end() :] for text in texts]
    return [_answered(prompt, name, answer) for name, answer in zip(pair, answers, strict=True)]
