"""The stages of tiny_t5.py:build in one process, in the order that the data takes.

input_ids          int64 [batch, seq]
attention_mask     int64 [batch, seq]
labels             int64 [batch, target]
decoder_input_ids  int64 [batch, target]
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
        self.stage_0.decoder.embed_tokens.weight = (
            self.stage_0.encoder.embed_tokens.weight
        )
        self.stage_1.lm_head.weight = self.stage_0.encoder.embed_tokens.weight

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
        """Take the model's state dict, together with constants.safetensors if there is one."""
        for stage in self.children():
            for name, tensor in (*stage.named_parameters(), *stage.named_buffers()):
                tensor.data = tensors[name].to(tensor)
