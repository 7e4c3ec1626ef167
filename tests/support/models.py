"""Small models, each with a way to make a batch."""

import torch
import torch.nn.functional as F
import transformers
from torch import nn

VOCABULARY = 40


def tokens(rows, length, seed=0):
    """Rows differ in their padding and in their count of ignored labels."""
    draw = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, VOCABULARY, (rows, length), generator=draw)
    mask = torch.arange(length) < torch.randint(
        length // 2 + 1, length + 1, (rows, 1), generator=draw
    )
    return {
        "input_ids": ids * mask,
        "attention_mask": mask.long(),
        "labels": ids.masked_fill(~mask, -100),
    }


def t5(layers=2):
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 32, "num_heads": 2, "num_layers": layers}
    config = transformers.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def t5_batch(rows, length, seed=0):
    batch = tokens(rows, length, seed)
    return batch | {"labels": batch["labels"][:, : length - 2].clone()}


def gpt2(layers=2):
    sizes = {"n_embd": 16, "n_head": 2, "n_layer": layers, "n_positions": 32}
    config = transformers.GPT2Config(vocab_size=VOCABULARY, bos_token_id=1, eos_token_id=2, **sizes)
    return transformers.GPT2LMHeadModel(config)


def bert(layers=2):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=VOCABULARY, num_hidden_layers=layers, **sizes)
    return transformers.BertForMaskedLM(config)


def llama(layers=4):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=layers, **sizes)
    return transformers.LlamaForCausalLM(config)


class Block(nn.Module):
    def __init__(self, width, dropout=0.0):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, hidden):
        return hidden + self.dropout(self.down(F.gelu(self.up(self.norm(hidden)))))


class Stack(nn.Module):
    """A language model with no attention, which is quick to capture."""

    def __init__(self, blocks=4, width=8, vocabulary=VOCABULARY, dropout=0.0, tied=False):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(blocks))
        self.head = nn.Linear(width, vocabulary, bias=False)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, input_ids, labels):
        hidden = self.embed(input_ids)
        for block in self.blocks:
            hidden = block(hidden)
        logits = self.head(hidden)
        return {"loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten()), "logits": logits}


def stack_batch(rows, length=6, seed=0):
    batch = tokens(rows, length, seed)
    return {"input_ids": batch["input_ids"], "labels": batch["labels"]}


class Around(nn.Module):
    """Three linear layers, used as a given function says."""

    def __init__(self, function, width=4):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(width, width) for _ in range(3))
        self.function = function

    def forward(self, x, y):
        return self.function(self, x, y)


def pair(rows, *shape, seed=0):
    draw = torch.Generator().manual_seed(seed)
    return tuple(torch.randn(rows, *shape, 4, generator=draw) for _ in range(2))
