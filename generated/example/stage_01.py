"""Stage 1 of 2 of tiny_t5.py:build, on device 1: decoder.block.0 to decoder.block.2,
decoder.final_layer_norm, lm_head.

Takes    encoder_last_hidden_state  float32 [batch, seq, 128]      from stage 0
         hidden_states              float32 [batch, target, 128]   from stage 0
         attention_mask             int64 [batch, seq]             from the batch
         labels                     int64 [batch, target]          from the batch
         label_count                int64 []                       from totals.py
Returns  logits                     float32 [batch, target, 1000]  to the caller
         loss                       float32 []                     to the caller
915.8K parameters. Predicted: 20.1 ms forward, 13.5 ms backward.

To run it alone, given the model's `state_dict` and those arguments:

    from stage_01 import Stage1

    stage = Stage1().eval()  # or .train()
    stage.load_state_dict(state_dict, strict=False)  # picks out its own
    logits, loss = stage(
        encoder_last_hidden_state, hidden_states, attention_mask, labels, label_count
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


class T5Attention_2(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q = nn.Linear(128, 128, bias=False)
        self.k = nn.Linear(128, 128, bias=False)
        self.v = nn.Linear(128, 128, bias=False)
        self.o = nn.Linear(128, 128, bias=False)

    def forward(
        self,
        hidden_states: Tensor,
        key_value_states: Tensor,
        mask: Tensor,
        position_bias: Tensor,
    ) -> Tensor:
        batch, target = hidden_states.shape[:2]
        seq = key_value_states.shape[1]
        query = self.q(hidden_states).reshape(batch, target, -1, 32).transpose(1, 2)
        key = self.k(key_value_states).reshape(batch, seq, -1, 32).transpose(1, 2)
        value = self.v(key_value_states).reshape(batch, seq, -1, 32).transpose(1, 2)
        attention_mask = torch.where(mask, position_bias, -3.4028234663852886e38)
        attn_output = F.scaled_dot_product_attention(
            query,
            key,
            value,
            attention_mask,
            dropout_p=0.1 if self.training else 0.0,
            scale=1.0,
        )
        return self.o(attn_output.transpose(1, 2).reshape(batch, target, -1))


class T5LayerCrossAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer_norm = T5LayerNorm()
        self.EncDecAttention = T5Attention_2()

    def forward(
        self,
        hidden_states: Tensor,
        key_value_states: Tensor,
        attention_mask: Tensor,
        position_bias: Tensor,
    ) -> Tensor:
        normed_hidden_states = self.layer_norm(hidden_states)
        attention_output = self.EncDecAttention(
            normed_hidden_states, key_value_states, attention_mask, position_bias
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
        self.layer = nn.ModuleDict()
        self.layer["0"] = T5LayerSelfAttention()
        self.layer["1"] = T5LayerCrossAttention()
        self.layer["2"] = T5LayerFF()

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor,
        position_bias: Tensor,
        encoder_hidden_states: Tensor,
        encoder_attention_mask: Tensor,
        encoder_decoder_position_bias: Tensor,
    ) -> Tensor:
        hidden_states = self.layer["0"](hidden_states, attention_mask, position_bias)
        hidden_states = self.layer["1"](
            hidden_states,
            encoder_hidden_states,
            encoder_attention_mask,
            encoder_decoder_position_bias,
        )
        hidden_states = self.layer["2"](hidden_states)
        return hidden_states


class Stage1(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.decoder = nn.Module()
        self.decoder.block = nn.ModuleDict(
            {str(index): T5Block() for index in range(3)}
        )
        self.decoder.final_layer_norm = T5LayerNorm()
        self.lm_head = nn.Linear(128, 1000, bias=False)
        self.decoder.block["0"].layer[
            "0"
        ].SelfAttention.relative_attention_bias = nn.Embedding(32, 4)
        self._unloaded = {*self.state_dict()}
        self._tied = {
            "lm_head.weight": (
                "shared.weight",
                "encoder.embed_tokens.weight",
                "decoder.embed_tokens.weight",
            )
        }
        self.register_load_state_dict_pre_hook(find_tied)
        self.register_load_state_dict_pre_hook(note_loaded)

    def forward(
        self,
        encoder_last_hidden_state: Tensor,
        hidden_states: Tensor,
        attention_mask: Tensor,
        labels: Tensor | None,
        label_count: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        require_weights(self)
        batch, seq = encoder_last_hidden_state.shape[:2]
        target = hidden_states.shape[1]
        device = encoder_last_hidden_state.device
        if not (seq > 1 and target > 1):
            raise ValueError(
                "The model was captured only for sizes that meet seq > 1 and target > 1."
            )
        batch_indices = torch.arange(batch, device=device)
        q_indices = torch.arange(target, device=device)
        q_idx = q_indices[None, None, :, None]
        kv_idx = q_indices[None, None, None]
        kv_idx_mask = kv_idx <= q_idx
        mask = kv_idx_mask.expand(batch, -1, target, target)
        padding_mask = attention_mask.bool()
        kv_indices = torch.arange(seq, device=device)
        batch_idx = batch_indices[:, None, None, None]
        q_idx = q_indices[None, None, :, None]
        kv_idx = kv_indices[None, None, None]
        attention_mask = (q_idx >= 0) & padding_mask[batch_idx, kv_idx]
        positions = torch.arange(target, device=device)
        context_position = positions[:, None]
        memory_position = positions[None]
        relative_position = memory_position - context_position
        relative_position = -torch.min(
            relative_position,
            torch.zeros((target, target), dtype=torch.int64, device=device),
        )
        is_small = relative_position < 16
        scaled_relative_position = (
            (relative_position.float() / 16).log() / 2.0794415416798357 * 16
        ).long()
        relative_position_if_large = scaled_relative_position + 16
        relative_position_if_large = torch.min(
            relative_position_if_large, torch.full((target, target), 31, device=device)
        )
        relative_position_bucket = torch.where(
            is_small, relative_position, relative_position_if_large
        )
        values = (
            self.decoder.block["0"]
            .layer["0"]
            .SelfAttention.relative_attention_bias(relative_position_bucket)
        )
        position_bias = values.permute(2, 0, 1)[None]
        encoder_decoder_position_bias = torch.zeros(
            (1, 4, target, seq), dtype=torch.float32, device=device
        )
        for block in self.decoder.block.values():
            hidden_states = block(
                hidden_states,
                mask,
                position_bias,
                encoder_last_hidden_state,
                attention_mask,
                encoder_decoder_position_bias,
            )
        hidden_states = self.decoder.final_layer_norm(hidden_states)
        sequence_output = F.dropout(hidden_states, 0.1, training=self.training)
        sequence_output = sequence_output * 0.08838834764831845
        logits = self.lm_head(sequence_output)
        if labels is not None:
            loss_sum = F.cross_entropy(
                logits.reshape(-1, 1000), labels.reshape(-1), reduction="sum"
            )
            loss = loss_sum / label_count
        else:
            loss = None
        return logits, loss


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
