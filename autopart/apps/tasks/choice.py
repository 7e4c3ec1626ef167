"""The class for each task."""

from autopart.apps.data.run_options import DecodingOptions
from autopart.apps.tasks.classification import ImageClassification, TextClassification
from autopart.apps.tasks.language import Causal, Seq2Seq
from autopart.apps.tasks.masked import Masked
from autopart.apps.tasks.model import TaskModel
from autopart.apps.tasks.questions import QuestionAnswering
from autopart.apps.tasks.speech import Speech
from autopart.apps.tasks.tagging import Tagging
from autopart.apps.tasks.task import Task
from autopart.errors import AutopartError

_CLASSES: dict[str, type[Task]] = {
    "causal-lm": Causal,
    "seq2seq-lm": Seq2Seq,
    "masked-lm": Masked,
    "classification": TextClassification,
    "token-classification": Tagging,
    "question-answering": QuestionAnswering,
    "image-classification": ImageClassification,
    "speech-seq2seq": Speech,
}


def task_for(model: TaskModel, decoding: DecodingOptions | None = None) -> Task:
    """Without `decoding` it is for training, and its rows have targets."""
    kind, options = _CLASSES[model.task], model.options
    asked = {
        "--input-column so many times": len(options.input_columns) > kind.most_inputs,
        "a target column": options.target_column and (decoding or kind is Masked),
        "--rejected-column": options.rejected_column and (decoding or not kind.writes),
        "--no-target": options.no_target and kind is not Causal,
        "--chat": options.chat and not kind.writes,
        "--stride": options.stride is not None and kind is not QuestionAnswering,
        "--language": options.language and kind is not Speech,
        "--prefix": options.prefix and kind in (Tagging, ImageClassification, Speech),
        "sampling or beams": decoding
        and (decoding.samples or decoding.beams > 1)
        and not (kind.writes or kind is Speech),
    }
    for what in (what for what, is_asked in asked.items() if is_asked):
        raise AutopartError(f"The task {model.task} has no use for {what} here. Leave that out.")
    return kind(model, decoding)
