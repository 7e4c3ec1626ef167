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

from collections.abc import Callable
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
        self._weights_guard = WeightsGuard(
            self,
            tied=(
                (
                    "shared.weight",
                    "encoder.embed_tokens.weight",
                    "decoder.embed_tokens.weight",
                    "lm_head.weight",
                ),
            ),
        )

    def forward(
        self,
        encoder_last_hidden_state: Tensor,
        hidden_states: Tensor,
        attention_mask: Tensor,
        labels: Tensor | None,
        label_count: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        self._weights_guard.check()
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
        attention_mask_2 = (kv_idx <= q_idx).expand(batch, -1, target, target)
        padding_mask = attention_mask.bool()
        kv_indices = torch.arange(seq, device=device)
        batch_idx = batch_indices[:, None, None, None]
        q_idx = q_indices[None, None, :, None]
        kv_idx = kv_indices[None, None, None]
        result = q_idx >= 0
        attention_mask = result & padding_mask[batch_idx, kv_idx]
        arange = torch.arange(target, device=device)
        context_position = arange[:, None]
        memory_position = arange[None]
        relative_position = memory_position - context_position
        relative_position = -torch.min(
            relative_position,
            torch.zeros((target, target), dtype=torch.int64, device=device),
        )
        is_small = relative_position < 16
        div = (relative_position.float() / 16).log() / 2.0794415416798357
        relative_position_if_large = (div * 16).long() + 16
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
        position_bias_2 = torch.zeros(
            (1, 4, target, seq), dtype=torch.float32, device=device
        )
        for block in self.decoder.block.values():
            hidden_states = block(
                hidden_states,
                attention_mask_2,
                position_bias,
                encoder_last_hidden_state,
                attention_mask,
                position_bias_2,
            )
        hidden_states = self.decoder.final_layer_norm(hidden_states)
        sequence_output = F.dropout(hidden_states, 0.1, training=self.training)
        sequence_output = sequence_output * 0.08838834764831845
        logits = self.lm_head(sequence_output)
        if labels is not None:
            target_2 = labels.reshape(-1)
            loss_sum = F.cross_entropy(
                logits.reshape(-1, 1000), target_2, reduction="sum"
            )
            loss = loss_sum / label_count
        else:
            loss = None
        return logits, loss


class WeightsGuard:
    """Has `load_state_dict` fill all of a stage, which may not run until it has."""

    def __init__(
        self,
        stage: nn.Module,
        constants: Callable[[], dict[str, Tensor]] = dict,
        tied: tuple[tuple[str, ...], ...] = (),
    ) -> None:
        self.constants, self.tied = constants, tied
        self.loaded: set[str] = set()
        self.missing: list[str] = []
        self.fill(stage, {}, set())
        self.hooks = [
            stage.register_load_state_dict_pre_hook(self.before_load),
            stage.register_load_state_dict_post_hook(self.after_load),
        ]

    def check(self) -> None:
        if self.missing:
            raise RuntimeError(
                f"{self.missing[0]} is not loaded ({len(self.missing)} missing in all). "
                "Give load_state_dict the model's state dict, and constants.safetensors "
                "if there is one. A stage that was built on the meta device needs assign=True."
            )

    def release(self) -> None:
        """Step aside, for a caller that puts every tensor in its place itself."""
        self.missing = []
        for hook in self.hooks:
            hook.remove()

    @staticmethod
    def tensors(stage: nn.Module) -> dict[str, Tensor]:
        parameters = stage.named_parameters(remove_duplicate=False)
        return dict([*parameters, *stage.named_buffers(remove_duplicate=False)])

    def before_load(
        self, stage: nn.Module, given: dict[str, Any], prefix: str, *rest: Any
    ) -> None:
        own = self.tensors(stage)
        for names in self.tied:  # a checkpoint may hold just one of these
            found = [given[prefix + name] for name in names if prefix + name in given]
            for name in own.keys() & names if found else ():
                given.setdefault(prefix + name, found[0])
        unsaved = own.keys() - stage.state_dict().keys()
        taken = {
            name: given.pop(prefix + name) for name in unsaved if prefix + name in given
        }
        self.loading = prefix, unsaved, taken, rest[-1]

    def after_load(self, stage: nn.Module, result: Any) -> None:
        prefix, unsaved, taken, errors = vars(self).pop("loading")
        saved = self.tensors(stage).keys() - unsaved
        copied = {name for name in saved if prefix + name not in result.missing_keys}
        if not errors:
            self.fill(stage, taken, copied)

    def fill(
        self, stage: nn.Module, given: dict[str, Tensor], copied: set[str]
    ) -> None:
        """Set the unsaved buffers, tie the weights, and note what is missing."""
        own = self.tensors(stage)
        values = self.constants() | given
        real = [tensor.device for tensor in own.values() if not tensor.is_meta]
        for name, value in values.items():
            if value.shape != own[name].shape:
                raise RuntimeError(
                    f"{name} must be {own[name].shape}, not {value.shape}."
                )
            device = real[0] if real else value.device
            own[name] = value.detach().to(device, own[name].dtype, copy=True)
        changed = set(values)
        for names in self.tied:
            held = [name for name in names if name in own]
            own |= dict.fromkeys(held, own[held[0]])
            changed.update(held[1:])
        for name in changed:
            path, _, key = name.rpartition(".")
            setattr(stage.get_submodule(path), key, own[name])
        known = self.loaded.union(copied, values)
        self.loaded = {name for name in own if name in known and not own[name].is_meta}
        self.missing = [name for name in own if name not in self.loaded]
