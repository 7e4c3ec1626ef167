"""The step of a plan for generation: all its sequences, from full prompts to their last tokens."""

import dataclasses
from collections.abc import Callable

import transformers

from autopart.ir.sizes import SEQ
from autopart.runtime.generation.session import Session
from autopart.runtime.generation.trial import made_up_request
from autopart.runtime.pipeline import Pipeline


def generating(pipe: Pipeline, most_steps: int | None = None) -> Callable[[], object]:
    """Return greedy decoding with no end token. Stopped early, it still has the whole cache."""
    plan = pipe.plan
    assert plan.generation is not None
    new_tokens = plan.generation.new_tokens

    def work(session: Session) -> None:
        words = session.model.config.get_text_config(decoder=True).vocab_size
        request = made_up_request(pipe.bundle.manifest, words, plan.rows, plan.sizes.get(SEQ, 1))
        start = request.input_ids.shape[1]
        config = transformers.GenerationConfig(max_length=start + new_tokens, num_beams=1)
        end = transformers.MaxLengthCriteria(start + min(most_steps or new_tokens, new_tokens))
        tokens = request.input_ids.to(session.device)
        request = dataclasses.replace(request, input_ids=tokens, config=config, criteria=[end])
        session.complete([session.search_for(request)])

    return lambda: pipe.generator.run(work, lambda *_: None)
