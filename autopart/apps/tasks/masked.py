"""Guessing masked words."""

from collections.abc import Sequence

import torch

from autopart.apps.data import shapes
from autopart.apps.data.columns import BadRowError
from autopart.apps.data.lookup import Lookup, Shape
from autopart.apps.data.rows import Row
from autopart.apps.tasks.batches import IGNORED, Example
from autopart.apps.tasks.task import Prediction, Show, Task
from autopart.errors import AutopartError
from autopart.runtime.pipeline import Pipeline

_MASKED_SHARE = 0.15


class Masked(Task):
    def shape(self, found: Lookup) -> Shape:
        return shapes.plain_text(found)

    def check(self, row: Row) -> None:
        tokenizer = self.model.tokenizer
        if tokenizer.mask_token_id is None:
            raise AutopartError("The tokenizer has no mask token. Give another with --tokenizer.")
        self.check_tokens(row.cells)
        if not self.trains:
            self.check_fits(row, example := self.encoded(row.cells, self.longest_to_predict))
            if tokenizer.mask_token_id not in example.inputs["input_ids"]:
                raise BadRowError(f"there is no {tokenizer.mask_token} to fill.")

    def examples(self, row: Row, draw: torch.Generator) -> list[Example]:
        """As for BERT: of the chosen tokens 80% are masked, 10% replaced and 10% left."""
        inputs, is_cut = self.encoded(row.cells, self.longest)
        tokenizer, ids = self.model.tokenizer, torch.tensor(inputs["input_ids"])
        special = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
        words = torch.tensor([token not in special for token in ids.tolist()]).nonzero().flatten()
        count = max(round(_MASKED_SHARE * len(words)), 1)
        chosen = words[torch.randperm(len(words), generator=draw)[:count]]
        labels = torch.full_like(ids, IGNORED)
        labels[chosen] = ids[chosen]
        fate = torch.rand(len(chosen), generator=draw)
        others = torch.randint(
            min(len(tokenizer), self.model.vocabulary), fate.shape, generator=draw
        )
        unmasked = torch.where(fate < 0.9, others, ids[chosen])
        ids[chosen] = torch.where(fate < 0.8, tokenizer.mask_token_id, unmasked)
        return [Example({"input_ids": ids.tolist(), "labels": labels.tolist()}, is_cut)]

    def shown(self, example: Example) -> str:
        ids, labels = example.inputs["input_ids"], example.inputs["labels"]
        whole = [own if label == IGNORED else label for own, label in zip(ids, labels, strict=True)]
        return self.marked(whole, labels)

    def predict(self, pipe: Pipeline, rows: Sequence[Row], show: Show) -> list[Prediction]:
        examples = [self.encoded(row.cells, self.longest_to_predict) for row in rows]
        tokenizer, found = self.model.tokenizer, []
        for each, best in zip(examples, self.logits(pipe, examples, "logits", True), strict=True):
            ids = torch.tensor(each.inputs["input_ids"])
            filled = torch.where(ids == tokenizer.mask_token_id, best[: len(ids)], ids).tolist()
            found.append({"prediction": tokenizer.decode(filled, skip_special_tokens=True)})
        return found
