"""The stages of tiny_t5.py:build in one process, in the order that the data takes.

input_ids          int64 [batch, seq]
attention_mask     int64 [batch, seq]
labels             int64 [batch, target]
decoder_input_ids  int64 [batch, target]

To run it alone, given the model's `state_dict` and those arguments:

    from pipeline import Pipeline

    pipeline = Pipeline().eval()  # or .train()
    pipeline.load_weights(state_dict)
    results = pipeline(
        input_ids=input_ids, attention_mask=attention_mask, labels=labels
    )
"""

from torch import Tensor, nn

# isort: split
from stage_00 import Stage0
from stage_01 import Stage1
from totals import Totals


class Pipeline(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.totals = Totals()
        self.stage_0 = Stage0()
        self.stage_1 = Stage1()
        self.tie_weights()
        self.register_load_state_dict_post_hook(Pipeline.tie_weights)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        labels: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
    ) -> dict[str, Tensor | None]:
        target = labels.shape[1] if labels is not None else decoder_input_ids.shape[1]
        label_count = self.totals(labels)
        encoder_last_hidden_state, hidden_states = self.stage_0(
            input_ids, attention_mask, labels, decoder_input_ids, target
        )
        logits, loss = self.stage_1(
            encoder_last_hidden_state,
            hidden_states,
            attention_mask,
            labels,
            label_count,
        )
        return {
            "loss": loss,
            "logits": logits,
            "encoder_last_hidden_state": encoder_last_hidden_state,
        }

    def load_weights(self, tensors: dict[str, Tensor]) -> None:
        """Take the model's state dict. Raise if a stage then lacks a tensor."""
        for stage in self.children():
            is_empty = any(tensor.is_meta for tensor in stage.state_dict().values())
            stage.load_state_dict(tensors, strict=False, assign=is_empty)
            if unloaded := getattr(stage, "_unloaded", None):
                raise KeyError(
                    f"{min(unloaded)} is missing. Add constants.safetensors, if any."
                )
        self.tie_weights()

    def tie_weights(self, *_: object) -> None:
        """Share the tied weights, which `assign=True` and `to_empty` set apart."""
        self.stage_0.decoder.embed_tokens.weight = (
            self.stage_0.encoder.embed_tokens.weight
        )
        self.stage_1.lm_head.weight = self.stage_0.encoder.embed_tokens.weight
