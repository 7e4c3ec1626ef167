"""One call of `generate`, as the process that has the logits sees it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from autopart.errors import InputError
from autopart.frontend.generation_inputs import last_position
from autopart.runtime.generation.beams import BeamSearch
from autopart.runtime.generation.progress import Progress
from autopart.runtime.generation.request import Probe, Request, Search
from autopart.runtime.generation.stand_in import check_arguments, stand_in_for
from autopart.runtime.generation.tokens import TokenSearch

Notify = Callable[[str, Any], None]  # passes an event on to each rank's listener
# Finishes some prompts, and may share them out among replicas if the flag allows that.
Complete = Callable[[Sequence[Progress], bool], None]

PUT, END, FINISHED = "put", "end", "finished"  # the events: a streamer's, and a count of prompts


@dataclasses.dataclass(frozen=True)
class _Streamer:
    notify: Notify

    def put(self, tokens: Tensor) -> None:
        self.notify(PUT, tokens.clone())

    def end(self) -> None:
        self.notify(END, None)


class Session:
    def __init__(
        self, model: Any, device: torch.device, complete: Complete, notify: Notify, seed: int
    ) -> None:
        """`model` need have no weights. `seed` is that of all the call's samples."""
        self.model, self.device, self._complete, self._notify = model, device, complete, notify
        self._seeds = torch.Generator("cpu").manual_seed(seed)
        self.has_drawn = False
        self._source_words = getattr(model.config, "vocab_size", None)

    def generate(self, args: Sequence[Any], arguments: Mapping[str, Any], streams: bool) -> Any:
        """Return what the model's own `generate` would. It may run several searches in turn."""

        def loop(request: Request) -> Any:
            self.complete([search := self.search_for(request)])
            return search.result()

        return self._through_transformers(loop, args, arguments, streams)

    def prepared(self, arguments: Mapping[str, Any], streams: bool = False) -> Request:
        """Return the request of a call that makes only one, without running it."""
        return self._through_transformers(lambda request: request, (), arguments, streams)

    def _through_transformers(
        self,
        loop: Callable[[Request], Any],
        args: Sequence[Any],
        arguments: Mapping[str, Any],
        streams: bool,
    ) -> Any:
        model = stand_in_for(self.model, self.device, loop, self.last_logits)
        check_arguments(model, arguments)
        given = {name: each for name, each in arguments.items() if name != "streamer"}
        given |= {"streamer": _Streamer(self._notify)} if streams else {}
        return model.generate(*on_device(args, self.device), **on_device(given, self.device))

    def search_for(self, request: Request, seeds: Sequence[int] = ()) -> TokenSearch | BeamSearch:
        """`seeds` has one for each prompt, in place of those that follow from the call's."""
        config = request.config
        request.check(
            self.model.config.get_text_config(decoder=True).vocab_size, self._source_words
        )
        if config.return_dict_in_generate and (
            config.output_attentions or config.output_hidden_states
        ):
            raise InputError(
                "The stages return no attentions and no hidden states. Turn those off."
            )
        if config.do_sample and not seeds:
            count = len(request.input_ids) // config.num_beams
            seeds = torch.randint(2**62, (count,), generator=self._seeds, device="cpu").tolist()
            self.has_drawn = True
        return (BeamSearch if config.num_beams > 1 else TokenSearch)(request, seeds)

    def last_logits(self, request: Request, continuation: Sequence[int] = ()) -> Tensor:
        self.complete([probe := Probe(request, continuation)])
        return probe.result()

    def complete(self, searches: Sequence[Search]) -> None:
        """Run searches to their ends, together where they allow it."""
        limit, free = last_position(self.model), [each for each in searches if not each.in_lockstep]
        for together in filter(None, [free, *([each] for each in searches if each.in_lockstep)]):
            prompts = [
                Progress(search, number, prompt, limit)
                for search in together
                for number, prompt in enumerate(search.prompts)
            ]
            for each in prompts:
                each.position()  # which refuses a prompt that is too long
                if each.source_length > last_position(self.model, of_decoder=False) + 1:
                    raise InputError(
                        f"An input of {each.source_length:,} tokens is more than the encoder has "
                        "positions for. Shorten it."
                    )
            is_tied = any(each.in_lockstep or each.reads_whole_batch for each in together)
            self._complete(prompts, not is_tied)


def streaming_to(streamer: Any) -> Notify:
    def listen(event: str, item: Any) -> None:
        if streamer is not None and event == PUT:
            streamer.put(item)
        elif streamer is not None and event == END:
            streamer.end()

    return listen


def next_seed() -> int:
    """Return a seed that follows from torch's global generator, which is left as it is."""
    copy = torch.Generator("cpu").set_state(torch.get_rng_state())
    return int(torch.randint(2**62, (), generator=copy, device="cpu"))


def advance_seed() -> None:
    torch.randint(2**62, (), device="cpu")


def for_caller(result: Any, args: Sequence[Any], arguments: Mapping[str, Any]) -> Any:
    """Return a result on the device of the call's first tensor."""
    given = (each for each in (*args, *arguments.values()) if isinstance(each, Tensor))
    return on_device(result, next((each.device for each in given), torch.device("cpu")))


def on_device(tree: Any, device: torch.device) -> Any:
    """Move the tensors among a call's arguments, or in its result."""
    if isinstance(tree, Tensor):
        return tree.to(device)
    if type(tree) in (list, tuple):
        return type(tree)(on_device(each, device) for each in tree)
    if type(tree) is dict:
        return {key: on_device(each, device) for key, each in tree.items()}
    if isinstance(tree, ModelOutput):
        return type(tree)(**on_device(dict(tree), device))
    return tree
