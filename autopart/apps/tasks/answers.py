"""Generating for prompts so that each gets the answer that it would get alone."""

import collections
from collections.abc import Sequence

import torch
import transformers

from autopart.apps.data.run_options import DecodingOptions
from autopart.apps.tasks.model import TaskModel
from autopart.ir.generation import DEFAULT_NEW_TOKENS
from autopart.process.quiet import quietly
from autopart.runtime.generation.limits import limits_of
from autopart.runtime.generation.request import Request
from autopart.runtime.generation.rules import Rules
from autopart.runtime.generation.session import Notify, Session
from autopart.runtime.pipeline import Pipeline

_PROMPTS_AT_ONCE = 256  # or more, so that groups seldom run empty


class Answerer:
    def __init__(self, model: TaskModel, decoding: DecodingOptions) -> None:
        self._model, self._decoding = model, decoding
        self._has_encoder = model.task == "seq2seq-lm"
        plan, cache = model.bundle.plan, model.bundle.manifest.cache
        self._limits = limits_of(plan, cache) if cache else None
        planned = plan.generation.new_tokens if plan.generation else DEFAULT_NEW_TOKENS
        self._most = decoding.max_new_tokens or planned
        self.prompts_at_once = max(_PROMPTS_AT_ONCE, 8 * plan.rows if cache else 0)

    def _start(self, prompt: Sequence[int]) -> int:
        return 1 if self._has_encoder else len(prompt)

    def _steps(self, prompt: Sequence[int]) -> int:
        """An answer ends where the model's positions do."""
        positions = self._model.positions
        return min(self._most, positions + 1 - self._start(prompt)) if positions else self._most

    def why_too_long(self, prompt: Sequence[int]) -> str:
        lengths = self._start(prompt), self._steps(prompt), len(prompt) * self._has_encoder
        return self._limits.why_too_long(*lengths) if self._limits else ""

    def answers(
        self,
        pipe: Pipeline,
        prompts: Sequence[list[int]],
        seeds: Sequence[int],
        listen: Notify,
        streams: bool = False,
    ) -> list[list[int]]:
        """Return the new tokens of each prompt. What it draws follows from its own seed."""
        pipe.generation_config = transformers.GenerationConfig.from_dict(
            self._model.generation or {}
        )
        may_pad = self._has_encoder or pipe.generator.ignores_padding

        def work(session: Session) -> list[list[int]]:
            # A processor such as the repetition penalty would take padding for a prompt's tokens.
            first = self._request(session, prompts[:1], streams=False)
            rules = Rules(first)
            pads = may_pad and not rules.reads_tokens
            alike = collections.defaultdict(list)
            # What needs all its rows at once gets no more than are sure to fit.
            most = max(pipe.plan.rows // pipe.plan.replicas // self._decoding.beams, 1)
            for at, prompt in enumerate(prompts):
                part = at // most if rules.need_whole_batch else 0
                alike[0 if pads else len(prompt), self._steps(prompt), part].append(at)
            searches = [
                session.search_for(
                    self._request(session, [prompts[at] for at in own], streams),
                    [seeds[at] for at in own],
                )
                for own in alike.values()
            ]
            session.complete(searches)
            found = {
                at: search.new_tokens(number)
                for own, search in zip(alike.values(), searches, strict=True)
                for number, at in enumerate(own)
            }
            return [found[at] for at in range(len(prompts))]

        return pipe.generator.run(work, listen)

    def _request(self, session: Session, prompts: Sequence[list[int]], streams: bool) -> Request:
        def padded(rows: Sequence[list[int]]) -> torch.Tensor:
            tensors, side = list(map(torch.tensor, rows)), "right" if self._has_encoder else "left"
            return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_side=side)

        arguments = self._decoding.as_arguments() | {
            "input_ids": padded(prompts),
            "attention_mask": padded([[1] * len(prompt) for prompt in prompts]),
            "tokenizer": self._model.tokenizer,
            "max_new_tokens": self._steps(prompts[0]),
        }
        with quietly():  # it would remark on the config's settings that these override
            return session.prepared(arguments, streams)
