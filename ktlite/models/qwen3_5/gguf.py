"""Qwen3.5 MoE in GGUF files.

llama.cpp orders the value heads by their place in a group first, and by key head second. That cannot be undone in the
columns of a quantised `ssm_out`, so all tensors keep that order, and the config says so.
"""

from collections.abc import Callable, Mapping
from typing import Annotated, ClassVar

import numpy as np
from msgspec import Meta

from ktlite.checkpoint.files import damaged
from ktlite.checkpoint.gguf.metadata import Metadata
from ktlite.checkpoint.gguf.splits import Splits
from ktlite.checkpoint.gguf.translation import ExpertCount, Size, layer_and_name, unknown_tensor
from ktlite.checkpoint.stored import Stored
from ktlite.errors import CheckpointError
from ktlite.family.blocks.gguf import OUTSIDE_LAYERS, DecoderTranslation

_SOFTMAX = 1
_MLP = ("gate", "up", "down")
_AROUND_MTP = {
    "nextn.eh_proj.weight": "mtp.fc.weight",
    "nextn.enorm.weight": "mtp.pre_fc_norm_embedding.weight",
    "nextn.hnorm.weight": "mtp.pre_fc_norm_hidden.weight",
    "nextn.shared_head_norm.weight": "mtp.norm.weight",
}


class Translation(DecoderTranslation):
    own_keys: ClassVar = {
        "ssm.conv_kernel": ("linear_conv_kernel_dim", Size),
        "ssm.group_count": ("linear_num_key_heads", Size),
        "ssm.state_size": ("linear_key_head_dim", Size),
        "ssm.time_step_rank": ("linear_num_value_heads", Size),
        "expert_count": ("num_experts", ExpertCount),
        "expert_feed_forward_length": ("moe_intermediate_size", Size),
        "expert_shared_feed_forward_length": ("shared_expert_intermediate_size", Size),
    }
    in_layers: ClassVar = {
        "post_attention_norm.weight": "post_attention_layernorm.weight",
        "attn_gate.weight": "linear_attn.in_proj_z.weight",
        "ssm_alpha.weight": "linear_attn.in_proj_a.weight",
        "ssm_beta.weight": "linear_attn.in_proj_b.weight",
        "ssm_conv1d.weight": "linear_attn.conv1d.weight",
        "ssm_a": "linear_attn.A_log",
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_norm.weight": "linear_attn.norm.weight",
        "ssm_out.weight": "linear_attn.out_proj.weight",
        "ffn_gate_inp.weight": "mlp.gate.weight",
        "ffn_gate_inp_shexp.weight": "mlp.shared_expert_gate.weight",
        **{f"ffn_{part}_shexp.weight": f"mlp.shared_expert.{part}_proj.weight" for part in _MLP},
    }
    expert_matrices: ClassVar = {part: f"mlp.experts.{{}}.{part}_proj.weight" for part in _MLP}
    has_output_gate = True

    def __init__(self, splits: Splits, keys: Metadata, vocab_size: int) -> None:
        super().__init__(splits, keys, vocab_size)
        common = self.common
        self._names = splits.tensors.keys()
        self.draft_blocks = keys.get("nextn_predict_layers", Annotated[int, Meta(ge=0, le=1)], 0)
        self._layers = layers = common["num_hidden_layers"] - self.draft_blocks
        self.config = common | {
            "model_type": "qwen3_5_moe_text",
            "num_hidden_layers": layers,
            "full_attention_interval": keys.get("full_attention_interval", Size, 4),
            # The half keeps the product with the head's width from rounding down.
            "partial_rotary_factor": min((keys.get("rope.dimension_count", Size) + 0.5) / common["head_dim"], 1),
            "linear_value_head_dim": keys.get("ssm.inner_size", Size) // common["linear_num_value_heads"],
            "ktlite_key_heads_alternate": True,
        }
        if recurrent := keys.get("attention.recurrent_layers", list[bool], [])[:layers]:
            self.config["layer_types"] = ["linear_attention" if each else "full_attention" for each in recurrent]
        keys.fix({"expert_weights_scale": 1.0, "expert_gating_func": _SOFTMAX})
        keys.refuse_unread("rope.dimension_sections", "feed_forward_length")

    def module_of(self, layer: int) -> str:
        return "mtp.layers.0" if layer == self._layers else super().module_of(layer)

    def official_tensors(self, layer: int | None, name: str, stored: Stored) -> Mapping[str, Stored]:
        if ("norm" in name or name == "ssm_a") and stored.dtype != "F32":
            raise damaged(stored.file, f"stores {name} as {stored.dtype}, where llama.cpp's converter writes F32")
        if layer == self._layers and name in _AROUND_MTP:
            return {_AROUND_MTP[name]: stored}
        # Full attention's three projections have the same name if they are joined.
        if name == "attn_qkv.weight" and f"blk.{layer}.ssm_out.weight" in self._names:
            return {f"model.layers.{layer}.linear_attn.in_proj_qkv.weight": stored}
        if name == "ssm_conv1d.weight":
            stored = stored._replace(shape=(*stored.shape[:-1], 1, stored.shape[-1]))
        if name == "ffn_gate_inp_shexp.weight" and len(stored.shape) == 1:  # the quantiser drops an axis of one row
            stored = stored._replace(shape=(1, *stored.shape))
        return super().official_tensors(layer, name, stored)

    def read(self, name: str, read_stored: Callable[[str], np.ndarray]) -> np.ndarray:
        """The files hold -exp(A_log), and 1 + w for the norms that multiply by it."""
        data = read_stored(name)
        if name.endswith(".A_log"):
            with np.errstate(all="ignore"):  # a rate that is not negative gives NaN or infinity, which is refused
                return np.log(-data.view(np.float32)).view(np.uint8)
        if data.ndim == 1 and name.endswith(".weight") and ".linear_attn." not in name:
            return (data.view(np.float32) - 1).view(np.uint8)
        return data

    def add_draft(self, draft: Splits) -> dict[str, Mapping[str, Stored]]:
        of_head = f"blk.{self._layers}.nextn.eh_proj.weight"
        if of_head in self._names:  # nextn_predict_layers may outlive the block
            raise CheckpointError(f"This model has its own MTP head, and needs no {draft.first}. Leave --draft out.")
        if of_head not in draft.tensors:
            raise CheckpointError(f"{draft.first} holds no MTP head for a Qwen3.5 of {self._layers} layers.")
        tensors = {}
        for name, stored in draft.tensors.items():
            if name not in OUTSIDE_LAYERS:  # the file repeats those
                tensors[name] = self.official_tensors(*layer_and_name(name), stored)
                if not tensors[name]:
                    raise unknown_tensor(name, stored)
        return tensors
