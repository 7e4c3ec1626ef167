"""Each model rewritten as a list of layers, as someone must who uses torch.distributed.pipelining.

A layer takes the tensors that flow down the pipeline, and returns the next ones. The rows have no
padding, so these leave the masks out, which spares them some work.
"""

import torch.nn.functional as F
from torch import nn


class Layer(nn.Module):
    def __init__(self, function, *modules, is_block=False):
        super().__init__()
        self.function, self.parts, self.is_block = function, nn.ModuleList(modules), is_block

    def forward(self, *flowing, **inputs):
        return self.function(*flowing, **inputs)


def _applying(*modules, is_block=False):
    chain = nn.Sequential(*modules)
    return Layer(lambda hidden, **_: (chain(hidden),), chain, is_block=is_block)


def _gpt2(model):
    body = model.transformer

    def embed(ids, **_):
        return (body.drop(body.wte(ids) + body.wpe.weight[: ids.shape[1]]),)

    return [
        Layer(embed, body.wte, body.wpe, body.drop),
        *(_applying(block, is_block=True) for block in body.h),
        _applying(body.ln_f, model.lm_head),
    ]


def _bert(model):
    blocks = (_applying(block, is_block=True) for block in model.bert.encoder.layer)
    return [_applying(model.bert.embeddings), *blocks, _applying(model.cls)]


def _resnet(model):
    stages = model.resnet.encoder.stages
    blocks = (_applying(block, is_block=True) for stage in stages for block in stage.layers)
    head = _applying(model.resnet.pooler, model.classifier)
    return [_applying(model.resnet.embedder), *blocks, head]


def _t5(model):
    encoder, decoder = model.encoder, model.decoder

    def after(tensor, received):
        """Its split backward fails on a value that is used twice and follows from weights alone."""
        return tensor + 0 * received[0, 0, 0]

    def bias_of(block, hidden):
        return after(block.layer[0].SelfAttention.compute_bias(*[hidden.shape[1]] * 2), hidden)

    # Which block is first or last is settled outside `run`, or each would be compiled by itself.
    def encoding(block):
        is_last = block is encoder.block[-1]

        def run(hidden, bias=None, **_):
            bias = bias_of(block, hidden) if bias is None else bias
            hidden, bias, _ = block(hidden, None, bias)
            if is_last:
                return (encoder.dropout(encoder.final_layer_norm(hidden)),)
            return hidden, bias

        last = [encoder.final_layer_norm] if is_last else []
        return Layer(run, block, *last, is_block=True)

    def decoding(block):
        is_last = block is decoder.block[-1]

        def run(memory, hidden=None, bias=None, *, decoder_input_ids):
            if hidden is None:
                hidden = after(decoder.dropout(decoder.embed_tokens(decoder_input_ids)), memory)
                bias = bias_of(block, hidden)
            hidden, bias, _ = block(hidden, None, bias, memory)
            return (hidden,) if is_last else (memory, hidden, bias)

        first = [decoder.embed_tokens] * (block is decoder.block[0])
        return Layer(run, block, *first, is_block=True)

    def head(hidden, **_):
        hidden = decoder.dropout(decoder.final_layer_norm(hidden))
        return (model.lm_head(hidden * model.model_dim**-0.5),)

    return [
        _applying(encoder.embed_tokens, encoder.dropout),
        *map(encoding, encoder.block),
        *map(decoding, decoder.block),
        Layer(head, decoder.final_layer_norm, model.lm_head),
    ]


def rewritten(model, batch):
    """Return the layers, the first one's input, the inputs of all, the targets and their loss."""
    kind, targets, inputs = model.config.model_type, batch["labels"], {}
    layers = {"gpt2": _gpt2, "t5": _t5, "bert": _bert, "resnet": _resnet}[kind](model)
    if kind == "gpt2":
        targets = F.pad(targets[:, 1:], (0, 1), value=-100)
    if kind == "t5":
        inputs = {"decoder_input_ids": model.prepare_decoder_input_ids_from_labels(targets)}

    def loss(logits, labels):
        return F.cross_entropy(logits.flatten(0, -2), labels.flatten())

    return layers, batch.get("input_ids", batch.get("pixel_values")), inputs, targets, loss
