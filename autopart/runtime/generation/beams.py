"""Beam search, with the results of Transformers' own. Each prompt is searched by itself."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from autopart.runtime.generation.request import Choice, Request
from autopart.runtime.generation.rules import Draws, Rules

_OUT = -1e9  # added to the score of a beam that must not be chosen


class Hypothesis(NamedTuple):
    score: float
    tokens: list[int]  # the new ones
    rows: list[int]  # of the batch, in which each of those was made


class BeamSearch:
    def __init__(self, request: Request, seeds: Sequence[int]) -> None:
        self._request, self.rules, config = request, Rules(request), request.config
        self._draws = Draws(seeds) if config.do_sample else None
        self.width: int = config.num_beams
        self.prompts = request.prompts(every=self.width)
        self._start, count = request.input_ids.shape[1], len(self.prompts)
        self.most_steps = request.max_length - self._start
        self.in_lockstep = self.rules.need_whole_batch or bool(self.rules.batch_criteria)
        self.reads_whole_batch = False
        self.is_timed = self.rules.is_timed
        self.answers: dict[int, Any] = {}
        # Enough that a full set can go on, even if each beam's best tokens are all end tokens.
        self._candidates = self.width * max(2, 1 + len(request.end_tokens))
        # Transformers takes a pad token of 0 for none.
        self._fill = (request.pad_token or request.end_tokens[0]) if request.end_tokens else -1
        self._tokens = request.input_ids.new_full(
            (count * self.width, request.max_length), self._fill
        )
        self._tokens[:, : self._start] = request.input_ids
        self._origins = torch.zeros_like(self._tokens[:, self._start :])
        # All beams begin alike, so only one of them may be continued.
        self._scores = torch.full((count, self.width), _OUT, device=self._tokens.device)
        self._scores[:, 0] = 0
        self._finished: list[list[Hypothesis]] = [[] for _ in range(count)]
        self._settled: set[int] = set()

    def advance(self, prompts: list[int], step: int, logits: Tensor) -> list[Choice]:
        width, column = self.width, self._start + step
        rows = [prompt * width + beam for prompt in prompts for beam in range(width)]
        logits = logits.float().repeat_interleave(width, 0) if step == 0 else logits.float()
        if self.rules.logits is not None:
            self.rules.logits.append(logits)
        scores = self.rules.processed(rows, self._tokens[:, :column], logits.log_softmax(-1))
        scores, beams, tokens = self._best(prompts, scores)
        parents = beams + beams.new_tensor(prompts)[:, None] * width
        grown, origins = self._tokens[parents, : column + 1], self._origins[parents, : step + 1]
        grown[:, :, -1], origins[:, :, -1] = tokens, parents
        stops = self._stops(prompts, grown)

        self._scores[prompts], kept = (scores + stops * _OUT).topk(width)
        going_on = torch.arange(len(prompts), device=kept.device)[:, None], kept
        self._tokens[rows, : column + 1] = grown[going_on].flatten(0, 1)
        self._origins[rows, : step + 1] = origins[going_on].flatten(0, 1)
        self._note_finished(prompts, step + 1, scores, stops, grown[:, :, self._start :], origins)
        after = beams[going_on] * (step > 0)
        return list(map(Choice, tokens[going_on].tolist(), after.tolist()))

    def _best(self, prompts: list[int], scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each prompt's candidates, the best first: their scores, beams and tokens."""
        words = scores.shape[1]
        totals = (scores.view(-1, self.width, words) + self._scores[prompts][:, :, None]).flatten(1)
        if self._draws:
            drawn = self._draws.raced(prompts, totals).topk(self._candidates).indices
            best, order = totals.gather(1, drawn).sort(descending=True)
            chosen = drawn.gather(1, order)
        else:
            best, chosen = totals.topk(self._candidates)
        return best, chosen // words, chosen % words

    def _stops(self, prompts: list[int], grown: Tensor) -> Tensor:
        stops = self.rules.stops(grown.flatten(0, 1)).view(grown.shape[:2])
        if self.rules.batch_criteria:
            firsts = self._tokens[:: self.width, None, : grown.shape[2]]
            whole = firsts.repeat(1, self._candidates, 1)
            whole[prompts] = grown
            stops |= self.rules.stops_in_batch(whole.flatten(0, 1)).view(whole.shape[:2])[prompts]
        return stops

    def _note_finished(
        self,
        prompts: list[int],
        length: int,
        scores: Tensor,
        stops: Tensor,
        tokens: Tensor,
        origins: Tensor,
    ) -> None:
        """Keep the best candidates that have ended, and settle the prompts that cannot gain."""
        config, width = self._request.config, self.width
        is_hopeful = config.early_stopping == "never" and config.length_penalty > 0
        reach = (self.most_steps if is_hopeful else length) ** config.length_penalty
        hopes = (self._scores[prompts, 0] / reach).tolist()
        final, ends = (scores / length**config.length_penalty).tolist(), stops.tolist()
        for at, prompt in enumerate(prompts):
            if prompt in self._settled:
                continue
            finished = self._finished[prompt]
            finished += [
                Hypothesis(final[at][j], tokens[at, j].tolist(), origins[at, j].tolist())
                for j in range(width)
                if ends[at][j] and final[at][j] > _OUT
            ]
            finished[:] = sorted(finished, key=lambda each: -each.score)[:width]
            is_full = len(finished) == width
            is_hopeless = is_full and (
                config.early_stopping is True or hopes[at] <= finished[-1].score
            )
            if is_hopeless or all(ends[at]):
                self._settled.add(prompt)
        if not self.rules.keeps_scores or len(self._settled) == len(self.prompts):
            self.answers |= {p: self._finished[p] for p in prompts if p in self._settled}

    def new_tokens(self, prompt: int) -> list[int]:
        return next((Hypothesis(*best).tokens for best in self.answers[prompt]), [])

    def result(self) -> Any:
        request, count = self._request, self._request.config.num_return_sequences
        lacking = [Hypothesis(_OUT, [], [])] * count  # where the processors ruled all else out
        best = [
            Hypothesis(*each)
            for prompt in range(len(self.prompts))
            for each in [*self.answers[prompt], *lacking][:count]
        ]
        longest = max(len(each.tokens) for each in best)

        def padded(rows: list[list[int]], fill: int) -> Tensor:
            return request.input_ids.new_tensor(
                [row + [fill] * (longest - len(row)) for row in rows]
            )

        prompts = request.input_ids[:: self.width].repeat_interleave(count, 0)
        sequences = torch.cat([prompts, padded([each.tokens for each in best], self._fill)], dim=1)
        if not request.config.return_dict_in_generate:
            return sequences
        scores = self._scores.new_tensor([each.score for each in best])
        kind = "DecoderOnly" if request.source is None else "EncoderDecoder"
        return getattr(transformers.generation, f"GenerateBeam{kind}Output")(
            sequences=sequences,
            sequences_scores=scores if request.config.output_scores else None,
            beam_indices=padded([each.rows for each in best], -1).int(),
            **self.rules.kept(),
        )
