"""The loss and the task's scores on held-out rows."""

import collections
import math
import warnings
from typing import Any

from autopart.apps.data.rows import Rows
from autopart.apps.data.run_options import SavingOptions
from autopart.apps.tasks.scores import LOWER_IS_BETTER
from autopart.apps.tasks.task import Task
from autopart.apps.train.objectives import Objective, encoded
from autopart.errors import AutopartError, AutopartWarning, InputError, first_line, suggestion
from autopart.runtime.pipeline import Pipeline


class Evaluation:
    def __init__(self, task: Task, rows: Rows, saving: SavingOptions) -> None:
        self._task, self.rows, is_preference = task, rows, rows.shape.is_preference
        self._scored = (
            () if saving.eval_loss_only or is_preference else task.score_names(rows.shape)
        )
        self._has_perplexity = task.model.task in ("causal-lm", "masked-lm") and not is_preference
        names = [*self._scored, "loss", *(["accuracy", "margin"] if is_preference else [])]
        names += ["perplexity"] if self._has_perplexity else []
        self.best_by = (saving.best_by or names[0]).removeprefix("eval_")
        if self.best_by not in names:
            raise AutopartError(
                f"--best-by must be one of {', '.join(names)}.{suggestion(self.best_by, names)}"
            )

    def is_better(self, score: float, than: float | None) -> bool:
        sign = -1 if self.best_by in LOWER_IS_BETTER else 1
        return math.isfinite(score) and (than is None or sign * score > sign * than)

    def figures(self, pipe: Pipeline, objective: Objective, size: int) -> dict[str, float]:
        """Return them by their keys in the log. `size` is the rows of a batch."""
        rows, sums, total = self.rows, collections.defaultdict[str, float](float), 0
        pipe.eval()
        for index, start in enumerate(range(0, len(rows), size)):
            positions = range(start, min(start + size, len(rows)))
            examples = encoded(self._task, rows.read(positions), rows.shape.is_preference, index)
            means, count = objective(rows, positions, examples.examples)
            total += count
            for name, mean in means.items():
                sums[name] += mean * count
        found = {name: own / total for name, own in sums.items()}
        if self._has_perplexity:
            found["perplexity"] = math.exp(min(found["loss"], 700))
        return {f"eval_{name}": own for name, own in (found | self._scores(pipe)).items()}

    def _scores(self, pipe: Pipeline) -> dict[str, float]:
        if not self._scored:
            return {}
        task, shape, found, right = self._task, self.rows.shape, list[Any](), list[Any]()
        try:
            for rows in self.rows.in_batches(task.rows_at_once):
                found += (each["prediction"] for each in task.predict(pipe, rows, lambda _: None))
                right += (task.reference(shape, row) for row in rows)
        except InputError as error:  # which all ranks raise, and which should not end a long run
            self._scored, self.best_by = (), "loss"
            if pipe.rank == 0:
                message = f"Evaluation gives only the loss: {first_line(error)}"
                warnings.warn(message, AutopartWarning, stacklevel=2)
            return {}
        return task.scores(shape, found, right)
