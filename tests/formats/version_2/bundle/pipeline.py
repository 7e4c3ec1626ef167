"""The stages of Causal in one process, in the order that the data takes.

input_ids  int64 [batch, seq]
labels     int64 [batch, seq]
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

    def forward(
        self, input_ids: Tensor, labels: Tensor, loss_only: bool = False
    ) -> dict[str, Tensor | None]:
        needs_mask, label_count = self.totals(input_ids, labels)
        x = self.stage_0(input_ids, needs_mask)
        logits, loss = self.stage_1(x, labels, label_count, loss_only)
        return {"loss": loss, "logits": logits}

    def load_weights(self, tensors: dict[str, Tensor]) -> None:
        """Take the model's state dict, together with constants.safetensors if there is one."""
        for stage in self.children():
            for name, tensor in (*stage.named_parameters(), *stage.named_buffers()):
                tensor.data = tensors[name].to(tensor)
