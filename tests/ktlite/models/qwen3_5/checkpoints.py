"""Random Qwen3.5 checkpoints in the publisher's layout, and what transformers computes for them."""

import json

import torch
from safetensors.torch import load_file

from tests.checkpoints import Draws, write_checkpoint

TEXT = {
    "model_type": "qwen3_5_moe_text",
    "vocab_size": 304,
    "max_position_embeddings": 8192,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "hidden_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 96,
    "mtp_num_hidden_layers": 1,
    "rms_norm_eps": 1e-6,
    "eos_token_id": 1,
    "attn_output_gate": True,
    "mamba_ssm_dtype": "float32",
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 50000,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [3, 3, 2],
    },
}


def offset_norm(draw, width):
    return draw.normal(width, scale=0.2).bfloat16()


def linear_attention(draw, config):
    """Its heads range from forgetting within a few tokens to remembering for hundreds."""
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    rows = {"qkv": channels, "z": values, "b": heads, "a": heads}
    return {f"in_proj_{part}.weight": draw.dense(count, hidden) for part, count in rows.items()} | {
        "conv1d.weight": draw.dense(channels, 1, config["linear_conv_kernel_dim"]),
        "A_log": torch.linspace(-6, 1, heads),
        "dt_bias": draw.normal(heads).bfloat16(),
        "norm.weight": draw.norm(config["linear_value_head_dim"]).float(),
        "out_proj.weight": draw.dense(hidden, values),
    }


def full_attention(draw, config):
    hidden, width = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * width, config["num_key_value_heads"] * width
    shapes = {"q": (2 * queries, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, queries)}
    norms = {f"{part}_norm.weight": offset_norm(draw, width) for part in "qk"}
    return {f"{part}_proj.weight": draw.dense(*shape) for part, shape in shapes.items()} | norms


def layer_tensors(draw, config, name, kind, stacked):
    hidden, inter, count = config["hidden_size"], config["moe_intermediate_size"], config["num_experts"]
    shared = config["shared_expert_intermediate_size"]
    module, mixer = ("linear_attn", linear_attention) if kind == "linear_attention" else ("self_attn", full_attention)
    tensors = {f"{module}.{part}": tensor for part, tensor in mixer(draw, config).items()}
    tensors |= {f"{norm}_layernorm.weight": offset_norm(draw, hidden) for norm in ("input", "post_attention")}
    tensors |= {"mlp.gate.weight": draw.dense(count, hidden, gain=2)}
    tensors |= {"mlp.shared_expert_gate.weight": draw.dense(1, hidden)}
    for part, shape in {"gate": (shared, hidden), "up": (shared, hidden), "down": (hidden, shared)}.items():
        tensors[f"mlp.shared_expert.{part}_proj.weight"] = draw.dense(*shape)
    gate_and_up, down = draw.exact_in_q8_0(count, 2 * inter, hidden), draw.exact_in_q8_0(count, hidden, inter)
    if stacked:
        tensors |= {"mlp.experts.gate_up_proj": gate_and_up, "mlp.experts.down_proj": down}
    for expert in () if stacked else range(count):
        for part, matrix in zip(("gate", "up", "down"), (*gate_and_up[expert].chunk(2), down[expert]), strict=True):
            tensors[f"mlp.experts.{expert}.{part}_proj.weight"] = matrix.clone()
    return {f"{name}.{part}": tensor for part, tensor in tensors.items()}


def write_qwen(folder, seed=0, stacked=(0, 1), vision=True, **changes):
    """`stacked` are the layers whose experts lie in two stacks; the MTP block counts as the one after the last."""
    text, draw = TEXT | changes, Draws(seed)
    vocabulary, hidden = text["vocab_size"], text["hidden_size"]
    prefix = "model.language_model" if vision else "model"
    tensors = {f"{prefix}.embed_tokens.weight": draw.normal(vocabulary, hidden).bfloat16()}
    tensors[f"{prefix}.norm.weight"] = offset_norm(draw, hidden)
    if text.get("tie_word_embeddings"):
        tensors[f"{prefix}.embed_tokens.weight"] /= 8
    else:
        tensors["lm_head.weight"] = draw.dense(vocabulary, hidden, gain=2)
    for layer, kind in enumerate(text["layer_types"]):
        tensors |= layer_tensors(draw, text, f"{prefix}.layers.{layer}", kind, layer in stacked)
    if text["mtp_num_hidden_layers"]:
        tensors |= layer_tensors(draw, text, "mtp.layers.0", "full_attention", text["num_hidden_layers"] in stacked)
        tensors["mtp.fc.weight"] = draw.dense(hidden, 2 * hidden)
        for norm in "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm":
            tensors[f"mtp.{norm}.weight"] = offset_norm(draw, hidden)
    config = text | {"architectures": ["Qwen3_5MoeForCausalLM"]}
    if vision:
        tensors["model.visual.pos_embed.weight"] = draw.dense(16, 32)
        config = {"architectures": ["Qwen3_5MoeForConditionalGeneration"], "model_type": "qwen3_5_moe"}
        config |= {"text_config": text, "vision_config": {"depth": 1}, "image_token_id": 303}
    write_checkpoint(folder, config | {"vocab_size": vocabulary}, [tensors])
    (folder / "config.json").write_text(json.dumps(config))
    return folder


class Reference:
    """transformers' modules in float32, on a folder's weights or on others under the same names."""

    def __init__(self, folder, weights=None):
        from transformers.models.qwen3_5_moe import Qwen3_5MoeForCausalLM, Qwen3_5MoeTextConfig

        config = json.loads((folder / "config.json").read_text())
        self._text = config.get("text_config", config)
        weights = weights or load_file(folder / "model.safetensors")
        self._weights = {name.replace(".language_model", ""): each.float() for name, each in weights.items()}
        self._weights.setdefault("lm_head.weight", self._weights["model.embed_tokens.weight"])
        self._build = lambda **changes: Qwen3_5MoeForCausalLM(Qwen3_5MoeTextConfig(**self._text | changes))
        self._main = self._filled(self._build(), lambda name: name)

    def logits(self, ids):
        return self._main(torch.tensor([ids]), use_cache=False).logits[0]

    def draft_logits(self, ids, count):
        """The MTP head's for `count` drafts after the ids, computed from scratch as the publisher describes it."""
        hidden = self._main.model(torch.tensor([ids[:-1]]), use_cache=False).last_hidden_state[0]
        following = self._weights["model.embed_tokens.weight"][ids[1:]]
        return self.drafts_from(following, hidden, torch.arange(len(hidden)).expand(3, 1, -1), count)

    def drafts_from(self, following, hidden, positions, count):
        """From the model's outputs, the embeddings of the tokens that follow those, and positions [3, 1, T]."""
        block = self._filled(
            self._build(num_hidden_layers=1, layer_types=["full_attention"]),
            lambda name: name if "embed" in name or "head" in name else name.replace("model.", "mtp."),
        )
        rows = []
        for _ in range(count):
            parts = {"embedding": following, "hidden": hidden}
            normed = [
                torch.rms_norm(x, x.shape[1:], 1 + self._weights[f"mtp.pre_fc_norm_{part}.weight"], 1e-6)
                for part, x in parts.items()
            ]
            x = torch.cat(normed, 1) @ self._weights["mtp.fc.weight"].T
            output = block.model(inputs_embeds=x[None], position_ids=positions, use_cache=False).last_hidden_state[
                0, -1:
            ]
            rows.append(block.lm_head(output)[0])
            following = torch.cat([following, self._weights["model.embed_tokens.weight"][rows[-1].argmax()][None]])
            hidden = torch.cat([hidden, output])
            positions = torch.cat([positions, positions[..., -1:] + 1], -1)
        return torch.stack(rows)

    def _filled(self, model, name_on_disk):
        model.load_state_dict({name: self._weight(name_on_disk(name)) for name in model.state_dict()})
        return model.float().eval().requires_grad_(False)

    def _weight(self, name):
        if name in self._weights:
            return self._weights[name]
        experts, stack = name.rsplit(".", 1)
        parts = stack.split("_")[:-1]
        return torch.stack(
            [
                torch.cat([self._weights[f"{experts}.{expert}.{part}_proj.weight"] for part in parts])
                for expert in range(self._text["num_experts"])
            ]
        )
