"""The MTP head straight from its formulas, in float64, over a whole sequence at once. It shares no code with ktlite."""

import json

import torch
from safetensors.torch import load_file
from torch.nn.functional import silu, softplus

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


class PlainMtp:
    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text())
        self.tensors = {name: t for file in folder.glob("*.safetensors") for name, t in load_file(file).items()}

    def logits(self, streams, following):
        """From the last layer's streams [T, 4, D] and the token after each position."""
        token = self.norm(self.tensors["embed.weight"].double()[following], "enorm") @ self.matrix("e_proj").T
        streams = token[:, None] + self.norm(streams.double(), "hnorm") @ self.matrix("h_proj").T
        streams = self.sublayer(self.sublayer(streams, "attn", self.attention), "ffn", self.experts)
        gates = rms(streams.flatten(1)) @ self.value("hc_head_fn").T * self.value("hc_head_scale")
        collapsed = (((gates + self.value("hc_head_base")).sigmoid() + 1e-6)[..., None] * streams).sum(1)
        return self.norm(collapsed, "norm") @ self.tensors["head.weight"].double().T

    def sublayer(self, streams, name, function):
        scales = self.value(f"hc_{name}_scale").repeat_interleave(torch.tensor([4, 4, 16]))
        gates = rms(streams.flatten(1)) @ self.value(f"hc_{name}_fn").T * scales + self.value(f"hc_{name}_base")
        mix = gates[:, 8:].view(-1, 4, 4).softmax(2) + 1e-6
        for axis in [1] + [2, 1] * 19:
            mix = mix / (mix.sum(axis, keepdim=True) + 1e-6)
        x = self.norm(((gates[:, :4].sigmoid() + 1e-6)[..., None] * streams).sum(1), f"{name}_norm")
        return 2 * gates[:, 4:8, None].sigmoid() * function(x)[:, None] + torch.einsum("tij,tid->tjd", mix, streams)

    def attention(self, x):
        width, groups, positions = self.config["head_dim"], self.config["o_groups"], torch.arange(len(x))
        queries = self.norm(x @ self.matrix("attn.wq_a").T, "attn.q_norm") @ self.matrix("attn.wq_b").T
        queries = self.turn(rms(queries.view(len(x), -1, width)), positions)
        rows = self.turn(self.norm(x @ self.matrix("attn.wkv").T, "attn.kv_norm")[:, None], positions)[:, 0]
        age = positions[:, None] - positions
        weights = (queries @ rows.T / width**0.5).exp() * ((age >= 0) & (age < 128))[:, None]
        heads = weights @ rows / (weights.sum(2) + self.value("attn.attn_sink").exp())[..., None]
        grouped = self.turn(heads, -positions).view(len(x), groups, -1)
        low = torch.einsum("tgi,goi->tgo", grouped, self.matrix("attn.wo_a").unflatten(0, (groups, -1)))
        return low.flatten(1) @ self.matrix("attn.wo_b").T

    def experts(self, x):
        def expert(name):
            gate, up = x @ self.matrix(f"{name}.w1").T, x @ self.matrix(f"{name}.w3").T
            return (silu(gate.clamp(max=10)) * up.clamp(-10, 10)) @ self.matrix(f"{name}.w2").T

        scores = softplus(x @ self.value("ffn.gate.weight").T).sqrt()
        best = (scores + self.value("ffn.gate.bias")).topk(self.config["num_experts_per_tok"]).indices
        shares = torch.zeros_like(scores).scatter(1, best, scores.gather(1, best))
        shares *= self.config["routed_scaling_factor"] / shares.sum(1, keepdim=True)
        routed = sum(share[:, None] * expert(f"ffn.experts.{number}") for number, share in enumerate(shares.T))
        return routed + expert("ffn.shared_experts")

    def turn(self, x, positions):
        angles = positions[:, None, None] * self.config["rope_theta"] ** (-torch.arange(32).double() / 32)
        pairs = torch.view_as_complex(x[..., -64:].unflatten(-1, (32, 2)).contiguous()) * torch.exp(1j * angles)
        return torch.cat([x[..., :-64], torch.view_as_real(pairs).flatten(-2)], -1)

    def value(self, name):
        return self.tensors[f"mtp.0.{name}"].double()

    def norm(self, x, name):
        return rms(x) * self.value(f"{name}.weight")

    def matrix(self, name):
        stored, scales = self.tensors[f"mtp.0.{name}.weight"], self.tensors[f"mtp.0.{name}.scale"].float().double()
        if stored.dtype != torch.int8:
            return stored.double() * torch.kron(scales, torch.ones(128, 128))
        codes = stored.view(torch.uint8).long()
        return FP4[torch.stack([codes % 16, codes // 16], 2).flatten(1)] * scales.repeat_interleave(32, 1)


def rms(x):
    return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()
