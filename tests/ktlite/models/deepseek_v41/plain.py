"""V4.1 in plain float32, a whole sequence at a time. It follows the published formulas, with no code of ktlite."""

import json
import math
from itertools import count, islice
from types import SimpleNamespace

import numpy as np
import torch
from safetensors.torch import load_file
from torch.nn.functional import pad, silu, softplus

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def read_weights(folder):
    """Every tensor as float32, with its scales applied."""
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    stored = {
        name: tensor for file in {*index["weight_map"].values()} for name, tensor in load_file(folder / file).items()
    }
    weights = {}
    for name, tensor in stored.items():
        if name.endswith(".scale"):
            continue
        if tensor.dtype == torch.int8:
            codes = tensor.view(torch.uint8).long()
            tensor = FP4[torch.stack([codes % 16, codes // 16], -1)].flatten(1)
        values = tensor.float()
        if (scales := stored.get(name.removesuffix("weight") + "scale")) is not None:
            scales = torch.exp2(scales.view(torch.uint8) - 127.0)
            values *= scales.repeat_interleave(len(values) // len(scales), 0).repeat_interleave(32, 1)
        weights[name.removesuffix(".weight")] = values
    return weights


def best(scores, allowed, count):
    """A mask of each row's `count` highest allowed scores."""
    order = scores.masked_fill(~allowed, -torch.inf).argsort(dim=1, descending=True, stable=True)
    return torch.zeros_like(allowed).scatter(1, order[:, :count], True) & allowed


class Plain:
    """After `logits`, `trace` has some of each layer's intermediate results, and `drafts` may be called.

    Each token id is its own Engram class, as with a tokenizer whose words are "w<id>".
    """

    def __init__(self, folder):
        self.c = SimpleNamespace(**json.loads((folder / "config.json").read_text())["text_config"])
        self.w = read_weights(folder)

    def logits(self, ids):
        c = self.c
        self.trace = {}
        self._means = []
        streams, reads = self._embed(ids)
        for layer in range(c.num_hidden_layers):
            name = f"layers.{layer}"
            if layer in c.engram_layer_ids:
                streams = self.trace[f"{name}.engram_out"] = self._engram(layer, ids, streams)
            if layer in getattr(c, "dspark_target_layer_ids", ()):
                self._means.append(streams.mean(1))
            attend = lambda x, layer=layer: self._main_attention(layer, x)  # noqa: E731
            streams, reads = self._layer(name, streams, reads, attend, c.num_experts_per_tok)
            self.trace[f"{name}.streams"] = streams
        return self._norm("norm", (reads[:, :, None] * streams).sum(1)) @ self.w["head"].T

    def drafts(self, position, token):
        """The ids, logits and confidence once the model has read up to `position`, and chosen `token`."""
        c, w = self.c, self.w
        seen = torch.arange(max(position + 1 - c.sliding_window, 0), position + 1)
        own = position + 1 + torch.arange(c.dspark_block_size)
        main = self._norm("mtp.0.main_norm", torch.cat(self._means, 1)[seen] @ w["mtp.0.main_proj"].T)
        streams, reads = self._embed([token] + [c.dspark_noise_token_id] * (len(own) - 1))
        for block in range(len(c.compress_ratios) - c.num_hidden_layers):
            name = f"mtp.{block}"

            def attend(x, name=f"{name}.attn"):
                rows = self._window_rows(name, torch.cat([main, x]), torch.cat([seen, own]), 0)
                return self._attend(name, x, own, 0, rows, torch.ones(len(own), len(rows), dtype=torch.bool))

            streams, reads = self._layer(name, streams, reads, attend, c.dspark_num_experts_per_tok)
        ids, logits, confidence = [token], [], []
        for hidden in (reads[:, :, None] * streams).sum(1):
            markov = w[f"{name}.markov_head.embed"][ids[-1]]
            logits.append(w["head"] @ self._norm(f"{name}.norm", hidden) + w[f"{name}.markov_head.head"] @ markov)
            confidence.append(w[f"{name}.confidence_head.proj"][0] @ torch.cat([hidden, markov]))
            ids.append(int(logits[-1].argmax()))
        return ids[1:], torch.stack(logits), torch.stack(confidence)

    def _rms(self, x):
        return x / (x.square().mean(-1, keepdim=True) + self.c.rms_norm_eps).sqrt()

    def _norm(self, name, x):
        return self.w[name] * self._rms(x)

    def _embed(self, ids):
        return self.w["embed"][ids][:, None].repeat(1, 4, 1), torch.eye(4)[[0] * len(ids)]

    def _layer(self, name, streams, reads, attend, top_k):
        eps = self.c.hc_eps
        for part, sublayer in (("attn", attend), ("ffn", lambda x: self._experts(f"{name}.ffn", x, top_k))):
            projection, base, scale = (self.w[f"{name}.hc_{part}_{each}"] for each in ("fn", "base", "scale"))
            gates = (
                self._rms(streams.flatten(1)) @ projection.T * scale.repeat_interleave(torch.tensor([4, 4, 16])) + base
            )
            mix = gates[:, 8:].view(-1, 4, 4).softmax(2) + eps
            for axis in [1] + [2, 1] * (self.c.hc_sinkhorn_iters - 1):
                mix = mix / (mix.sum(axis, keepdim=True) + eps)
            update = sublayer(self._norm(f"{name}.{part}_norm", (reads[:, :, None] * streams).sum(1)))
            streams = 2 * gates[:, 4:8, None].sigmoid() * update[:, None] + torch.einsum("tij,tid->tjd", mix, streams)
            reads = gates[:, :4].sigmoid() + eps
        return streams, reads

    def _experts(self, name, x, top_k):
        c, w = self.c, self.w

        def expert(own):
            gate = (x @ w[f"{own}.w1"].T).clamp(max=c.swiglu_limit)
            return (silu(gate) * (x @ w[f"{own}.w3"].T).clamp(-c.swiglu_limit, c.swiglu_limit)) @ w[f"{own}.w2"].T

        scores = softplus(x @ w[f"{name}.gate"].T).sqrt()
        shares = scores * best(scores + w[f"{name}.gate.bias"], torch.ones_like(scores, dtype=torch.bool), top_k)
        shares = c.routed_scaling_factor * shares / shares.sum(1, keepdim=True)
        routed = sum(share[:, None] * expert(f"{name}.experts.{number}") for number, share in enumerate(shares.T))
        return routed + expert(f"{name}.shared_experts")

    def _rope(self, x, positions, ratio):
        c = self.c
        pairs = c.qk_rope_head_dim // 2
        theta = c.compress_rope_theta if ratio else c.rope_theta
        frequencies = 1 / theta ** (torch.arange(pairs) / pairs)
        if ratio:
            yarn = {"beta_fast": 32, "beta_slow": 1} | c.rope_scaling
            fast, slow = (
                pairs * math.log(yarn["original_max_position_embeddings"] / (2 * math.pi * yarn[beta]), theta)
                for beta in ("beta_fast", "beta_slow")
            )
            low, high = max(math.floor(fast), 0), min(math.ceil(slow), 2 * pairs - 1)
            ramp = ((torch.arange(pairs) - low) / (high - low)).clamp(0, 1)
            frequencies = frequencies * (1 - ramp + ramp / yarn["factor"])
        angles = positions.view(-1, *[1] * (x.dim() - 1)) * frequencies
        tail = torch.complex(x[..., -2 * pairs :: 2], x[..., 1 - 2 * pairs :: 2]) * torch.polar(
            torch.tensor(1.0), angles
        )
        return torch.cat([x[..., : -2 * pairs], torch.view_as_real(tail).flatten(-2)], -1)

    def _window_rows(self, name, x, positions, ratio):
        return self._rope(self._norm(f"{name}.kv_norm", x @ self.w[f"{name}.wkv"].T), positions, ratio)

    def _queries(self, name, matrix, x, heads, positions, ratio):
        latent = self._norm(f"{name}.q_norm", x @ self.w[f"{name}.wq_a"].T)
        return self._rope((latent @ self.w[f"{name}.{matrix}"].T).view(len(x), heads, -1), positions, ratio)

    def _attend(self, name, x, positions, ratio, rows, allowed):
        c, w = self.c, self.w
        queries = self._queries(name, "wq_b", x, c.num_attention_heads, positions, ratio)
        scores = (queries @ rows.T / math.sqrt(c.head_dim)).masked_fill(~allowed[:, None], -torch.inf)
        shares = torch.cat([scores, w[f"{name}.attn_sink"].repeat(len(x), 1)[..., None]], 2).softmax(2)
        groups = self._rope(shares[..., :-1] @ rows, -positions, ratio).view(len(x), c.o_groups, -1)
        low_rank = torch.einsum("tgi,goi->tgo", groups, w[f"{name}.wo_a"].view(c.o_groups, c.o_lora_rank, -1))
        return low_rank.flatten(1) @ w[f"{name}.wo_b"].T

    def _main_attention(self, layer, x):
        c = self.c
        name = f"layers.{layer}.attn"
        ratio = c.compress_ratios[layer]
        positions = torch.arange(len(x))
        rows = self._window_rows(name, x, positions, ratio)
        ages = positions[:, None] - positions
        allowed = (ages >= 0) & (ages < c.sliding_window)
        if layer in c.kv_source_layer_ids:
            self._compress(name, x, ratio)
        if layer in c.index_source_layer_ids:
            self._chosen = self.trace[f"layers.{layer}.selected"] = self._choose(layer, name, x, positions, ratio)
        if ratio:
            rows = torch.cat([rows, self._entries])
            allowed = torch.cat([allowed, self._chosen], 1)
        return self._attend(name, x, positions, ratio, rows, allowed)

    def _compress(self, name, x, ratio):
        w = self.w
        blocks = x[: len(x) // ratio * ratio].view(-1, ratio, x.shape[1])
        values = blocks @ w[f"{name}.compressor.wkv"].T
        if ratio == 2:
            values = values * (blocks @ w[f"{name}.compressor.wgate"].T).softmax(1)
        latents = self._norm(f"{name}.compressor.norm", values.sum(1))
        firsts = ratio * torch.arange(len(latents))
        self._entries = self._rope(latents, firsts, ratio)
        self._keys = self._rope(
            self._norm(f"{name}.indexer.k_norm", latents @ w[f"{name}.indexer.wk"].T), firsts, ratio
        )

    def _choose(self, layer, name, x, positions, ratio):
        c = self.c
        queries = self._queries(name, "indexer.wq_b", x, c.index_n_heads, positions, ratio)
        scores = ((queries @ self._keys.T).relu() * (x @ self.w[f"{name}.indexer.weights_proj"].T)[..., None]).sum(1)
        numbers = torch.arange(len(self._keys))
        seen = (positions[:, None] + 1) // ratio
        visible = numbers < seen
        if layer == c.candidate_source_layer_id:
            size = c.candidate_block_size
            members = scores.masked_fill(~visible, -torch.inf).masked_fill(numbers == seen - 1, torch.inf)
            blocks = pad(members, (0, -len(numbers) % size), value=-torch.inf).view(len(x), -1, size).amax(2)
            self._candidates = best(blocks, blocks > -torch.inf, c.candidate_topk_blocks)[:, numbers // size]
        elif layer > c.candidate_source_layer_id >= 0:
            visible &= self._candidates
        return best(scores, visible, c.index_topk)

    def _engram(self, layer, ids, streams):
        c, w = self.c, self.w
        name = f"layers.{layer}.engram"
        longest = c.engram_max_ngram_size
        columns = (longest - 1) * c.engram_n_heads
        primes = (n for n in count(c.engram_vocab_size) if all(n % d for d in range(2, math.isqrt(n) + 1)))
        first = c.engram_layer_ids.index(layer) * columns
        primes = list(islice(primes, first, first + columns))
        bound = (2**63 - 1) // c.engram_compressed_vocab_size // 2
        multipliers = (2 * np.random.default_rng(10007 * layer).integers(0, bound, longest, np.int64) + 1).tolist()
        rows = []
        for position in range(len(ids)):
            for column, prime in enumerate(primes):
                mixed = 0
                for back in range(2 + column // c.engram_n_heads):
                    mixed ^= multipliers[back] * (ids[position - back] if back <= position else c.engram_pad_token_id)
                rows.append(sum(primes[:column]) + mixed % prime)
        vectors = (w[f"{name}.embed"][rows].view(len(ids), -1) @ w[f"{name}.wkv"].T).view(len(ids), 5, -1)
        products = self._rms(streams) * w[f"{name}.q_weight"] * w[f"{name}.k_weight"] * self._rms(vectors[:, :4])
        match = products.sum(2, keepdim=True) / math.sqrt(c.hidden_size)
        return streams + (match.sign() * match.abs().clamp(min=1e-6).sqrt()).sigmoid() * vectors[:, 4:]


class RoundedPlain(Plain):
    """With window rows, entries and the indexer rounded as in training."""

    def _window_rows(self, *arguments):
        return _rounded(super()._window_rows(*arguments), 32, _to_fp8, lambda most: _power_above(most / 448))

    def _compress(self, *arguments):
        super()._compress(*arguments)
        self._entries = _rounded(self._entries, 16, _to_fp4, lambda most: _to_fp8((most / 6).clamp(2**-9, 448)))
        self._keys = self._for_indexer(self._keys)

    def _queries(self, name, matrix, *arguments):
        queries = super()._queries(name, matrix, *arguments)
        return self._for_indexer(queries) if matrix.startswith("indexer") else queries

    def _for_indexer(self, x):
        return _rounded(x, 32, _to_fp4, lambda most: _power_above(most / 6))


def _rounded(x, block, to_format, scale_for):
    blocks = x.unflatten(-1, (-1, block))
    scales = scale_for(blocks.abs().amax(-1, keepdim=True))
    return (to_format(blocks / scales) * scales).flatten(-2)


def _power_above(x):
    return x.log2().ceil().exp2()


def _to_fp8(x):
    return x.to(torch.float8_e4m3fn).float()


def _to_fp4(x):
    values = torch.cat([FP4[0::2], FP4[1::2]])  # the even codes first, which win ties
    return values[(x[..., None] - values).abs().argmin(-1)]
