"""The stages of Scaled in one process, in the order that the data takes.

input_ids  int64 [batch, seq]
labels     int64 [batch, seq]
"""

from torch import Tensor, nn

# isort: split
from stage_00 import Stage0
from stage_01 import Stage1
from stage_02 import Stage2
from stage_03 import Stage3
from totals import Totals


class Pipeline(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.totals = Totals()
        self.stage_0 = Stage0()
        self.stage_1 = Stage1()
        self.stage_2 = Stage2()
        self.stage_3 = Stage3()
        self.stage_3.head.weight = self.stage_0.embed.weight

    def forward(self, input_ids: Tensor, labels: Tensor) -> dict[str, Tensor | None]:
        label_count = self.totals(labels)
        h = self.stage_0(input_ids)
        h = self.stage_1(h)
        h = self.stage_2(h)
        logits, loss = self.stage_3(h, labels, label_count)
        return {"loss": loss, "logits": logits}

    def load_weights(self, tensors: dict[str, Tensor]) -> None:
        """Take the model's state dict, together with constants.safetensors if there is one."""
        for stage in self.children():
            for name, tensor in (*stage.named_parameters(), *stage.named_buffers()):
                tensor.data = tensors[name].to(tensor)
