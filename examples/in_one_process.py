"""Train a small T5 over two devices with no launcher, in any of three ways.

python examples/in_one_process.py loop
python examples/in_one_process.py trainer
python examples/in_one_process.py lightning
"""

import sys

import torch
from tiny_t5 import build, copying_rows

import autopart

STEPS, ROWS = 20, 16


def loop(model, rows):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for batch in torch.utils.data.DataLoader(rows, ROWS):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()


def trainer(model, rows):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "generated/tuned", per_device_train_batch_size=ROWS, max_steps=STEPS, learning_rate=1e-3
    )
    Trainer(model, arguments, train_dataset=rows).train()


def lightning(model, rows, optimizer=lambda parameters: torch.optim.AdamW(parameters, lr=1e-3)):
    import lightning

    class InPlace(lightning.pytorch.strategies.SingleDeviceStrategy):
        """Lightning would move the model to one device, and at the end to the CPU."""

        def model_to_device(self):
            pass

        def teardown(self):
            pass

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return optimizer(self.parameters())

    first = next(model.parameters()).device
    lightning.Trainer(
        accelerator=first.type, devices=1, strategy=InPlace(first), max_epochs=1, barebones=True
    ).fit(Task(), torch.utils.data.DataLoader(rows, ROWS))


def as_rows(batch):
    return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]


def main(way):
    devices = ["cuda:0", "cuda:1"] if torch.cuda.device_count() > 1 else ["cpu:0", "cpu:1"]
    model = autopart.parallelize(*build(), devices)
    held_out = copying_rows(ROWS, seed=1)
    print(f"before: loss {model.eval()(**held_out).loss:.3f}")
    train = {"loop": loop, "trainer": trainer, "lightning": lightning}[way]
    train(model.train(), as_rows(copying_rows(STEPS * ROWS)))
    print(f"after: loss {model.eval()(**held_out).loss:.3f}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "loop")
