"""Stage 0 of 2 of tiny_t5.py:build, on device 0: encoder.embed_tokens, encoder.block.0
to encoder.block.2, encoder.final_layer_norm, decoder.embed_tokens.

Takes    input_ids                  int64 [batch, seq]            from the batch
         attention_mask             int64 [batch, seq]            from the batch
         labels                     int64 [batch, target]         from the batch
         decoder_input_ids          int64 [batch, target]         from the batch
         target                     int                           that size in the batch
Returns  encoder_last_hidden_state  float32 [batch, seq, 128]     to stage 1 and the caller
         hidden_states              float32 [batch, target, 128]  to stage 1
718.8K parameters. Predicted: 17.2 ms forward, 11.0 ms backward.

To run it alone, given the model's `state_dict` and those arguments:

    from stage_00 import Stage0

    stage = Stage0().eval()  # or .train()
    stage.load_state_dict(state_dict, strict=False)  # picks out its own
    encoder_last_hidden_state, hidden_states = stage(
        input_ids, attention_mask, labels, decoder_input_ids, target
    )
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class T5LayerNorm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(128))

    def forward(self, hidden_states: Tensor) -> Tensor:
        variance = (hidden_states**2).mean(dim=-1, keepdim=True)
        return self.weight * (hidden_states * torch.rsqrt(variance + 1e-06))


class T5Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q = nn.Linear(128, 128, bias=False)
        self.k = nn.Linear(128, 128, bias=False)
        self.v = nn.Linear(128, 128, bias=False)
        self.o = nn.Linear(128, 128, bias=False)

    def forward(
        self, hidden_states: Tensor, mask: Tensor, position_bias: Tensor
    ) -> Tensor:
        batch, seq = hidden_states.shape[:2]
        query = self.q(hidden_states).reshape(batch, seq, -1, 32).transpose(1, 2)
        key = self.k(hidden_states).reshape(batch, seq, -1, 32).transpose(1, 2)
        value = self.v(hidden_states).reshape(batch, seq, -1, 32).transpose(1, 2)
        position_bias_mask = torch.where(mask, position_bias, -3.4028234663852886e38)
        attention_mask = position_bias_mask.contiguous()
        attn_output = F.scaled_dot_product_attention(
            query,
            key,
            value,
            attention_mask,
            dropout_p=0.1 if self.training else 0.0,
            scale=1.0,
        )
        return self.o(attn_output.transpose(1, 2).reshape(batch, seq, -1))


class T5LayerSelfAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer_norm = T5LayerNorm()
        self.SelfAttention = T5Attention()

    def forward(
        self, hidden_states: Tensor, attention_mask: Tensor, position_bias: Tensor
    ) -> Tensor:
        normed_hidden_states = self.layer_norm(hidden_states)
        attention_output = self.SelfAttention(
            normed_hidden_states, attention_mask, position_bias
        )
        return hidden_states + F.dropout(attention_output, 0.1, training=self.training)


class T5DenseActDense(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.wi = nn.Linear(128, 512, bias=False)
        self.wo = nn.Linear(512, 128, bias=False)

    def forward(self, hidden_states: Tensor) -> Tensor:
        hidden_states = F.relu(self.wi(hidden_states))
        hidden_states = F.dropout(hidden_states, 0.1, training=self.training)
        return self.wo(hidden_states)


class T5LayerFF(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer_norm = T5LayerNorm()
        self.DenseReluDense = T5DenseActDense()

    def forward(self, hidden_states: Tensor) -> Tensor:
        forwarded_states = self.DenseReluDense(self.layer_norm(hidden_states))
        return hidden_states + F.dropout(forwarded_states, 0.1, training=self.training)


class T5Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.ModuleDict({"0": T5LayerSelfAttention(), "1": T5LayerFF()})

    def forward(
        self, hidden_states: Tensor, attention_mask: Tensor, position_bias: Tensor
    ) -> Tensor:
        hidden_states = self.layer["0"](hidden_states, attention_mask, position_bias)
        hidden_states = self.layer["1"](hidden_states)
        return hidden_states


class T5Stack(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(1000, 128)
        self.block = nn.ModuleDict({str(index): T5Block() for index in range(3)})
        self.final_layer_norm = T5LayerNorm()
        self.block["0"].layer["0"].SelfAttention.relative_attention_bias = nn.Embedding(
            32, 4
        )

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        batch, seq = input_ids.shape
        device = input_ids.device
        inputs_embeds = self.embed_tokens(input_ids)
        padding_mask = attention_mask.bool()
        batch_indices = torch.arange(batch, device=device)
        q_indices = torch.arange(seq, device=device)
        batch_idx = batch_indices[:, None, None, None]
        q_idx = q_indices[None, None, :, None]
        kv_idx = q_indices[None, None, None]
        attention_mask = (q_idx >= 0) & padding_mask[batch_idx, kv_idx]
        hidden_states = F.dropout(inputs_embeds, 0.1, training=self.training)
        positions = torch.arange(seq, device=device)
        context_position = positions[:, None]
        memory_position = positions[None]
        relative_position = memory_position - context_position
        relative_buckets = (relative_position > 0).long() * 16 + 0
        relative_position = relative_position.abs()
        is_small = relative_position < 8
        scaled_relative_position = (
            (relative_position.float() / 8).log() / 2.772588722239781 * 8
        ).long()
        relative_position_if_large = scaled_relative_position + 8
        relative_position_if_large = torch.min(
            relative_position_if_large, torch.full((seq, seq), 15, device=device)
        )
        relative_buckets += torch.where(
            is_small, relative_position, relative_position_if_large
        )
        values = (
            self.block["0"]
            .layer["0"]
            .SelfAttention.relative_attention_bias(relative_buckets)
        )
        position_bias = values.permute(2, 0, 1)[None]
        for block in self.block.values():
            hidden_states = block(hidden_states, attention_mask, position_bias)
        hidden_states = self.final_layer_norm(hidden_states)
        return F.dropout(hidden_states, 0.1, training=self.training)


class T5StackPart(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(1000, 128)

    def forward(self, input_ids: Tensor) -> Tensor:
        return F.dropout(self.embed_tokens(input_ids), 0.1, training=self.training)


class Stage0(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = T5Stack()
        self.decoder = T5StackPart()
        self._unloaded = {*self.state_dict()}
        self._tied = {
            "encoder.embed_tokens.weight": (
                "shared.weight",
                "decoder.embed_tokens.weight",
                "lm_head.weight",
            ),
            "decoder.embed_tokens.weight": (
                "shared.weight",
                "encoder.embed_tokens.weight",
                "lm_head.weight",
            ),
        }
        self.register_load_state_dict_pre_hook(find_tied)
        self.register_load_state_dict_pre_hook(note_loaded)
        self.register_load_state_dict_post_hook(tie_weights)
        tie_weights(self)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        labels: Tensor | None,
        decoder_input_ids: Tensor | None,
        target: int,
    ) -> tuple[Tensor, Tensor]:
        require_weights(self)
        batch, seq = input_ids.shape
        device = input_ids.device
        if not (seq > 1):
            raise ValueError("The model was captured only for sizes that meet seq > 1.")
        encoder_last_hidden_state = self.encoder(input_ids, attention_mask)
        if labels is not None:
            shifted_input_ids = torch.zeros(
                (batch, target), dtype=torch.int64, device=device
            )
            shifted_input_ids[:, 1:] = labels[:, :-1].clone()
            shifted_input_ids[:, 0] = 0
            shifted_input_ids.masked_fill_(shifted_input_ids == -100, 0)
        input_ids = shifted_input_ids if labels is not None else decoder_input_ids
        return encoder_last_hidden_state, self.decoder(input_ids)


def tie_weights(stage: Any, *_: Any) -> None:
    stage.decoder.embed_tokens.weight = stage.encoder.embed_tokens.weight


def require_weights(stage: Any) -> None:
    if stage._unloaded:
        raise RuntimeError(
            f"{min(stage._unloaded)} is not loaded. Give load_state_dict the model's "
            "state dict, and constants.safetensors if the header names it. A stage "
            "that was built on the meta device needs assign=True."
        )


def find_tied(stage: Any, given: Any, prefix: str, *_: Any) -> None:
    """Take a tied tensor under any of its names, since a checkpoint may hold only one."""
    for own, names in stage._tied.items():
        for name in (name for name in names if prefix + name in given):
            given.setdefault(prefix + own, given[prefix + name])


def note_loaded(stage: Any, given: Any, prefix: str, options: Any, *_: Any) -> None:
    """Cross off the tensors that `load_state_dict` is about to fill."""
    for name, own in stage.state_dict().items():
        new = given.get(prefix + name)
        kept = new if options.get("assign_to_params_buffers") else own
        is_refused = isinstance(new, Tensor) and (
            new.shape != own.shape or kept.is_meta
        )
        if new is not None and not is_refused:
            stage._unloaded.discard(name)
