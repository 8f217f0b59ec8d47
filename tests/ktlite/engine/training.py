"""Trains a small V4 with transformers, and writes it in the official formats."""

import re
from contextlib import ExitStack

import torch
from safetensors.torch import load_file, save_file

from tests.quantized_files import block_maxima, microscaled, round_to_fp4, round_to_fp8, spread

_LEARNING_RATE = 1.5e-3
_BALANCE_WEIGHT = 0.01  # of the loss that keeps the routers from using only a few experts
_FP8_BLOCK = (128, 128)

# From the official names to transformers', in this order.
_RENAMINGS = {
    r"^embed\.": "embed_tokens.",
    r"^(?!head\.)": "model.",
    r"^head\.": "lm_head.",
    r"hc_head_": "hc_head.hc_",
    r"hc_(attn|ffn)_": r"\1_hc.",
    r"\.attn_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"\.attn\.": ".self_attn.",
    r"\.ffn\.": ".mlp.",
    r"attn_sink": "sinks",
    r"compressor\.norm": "compressor.kv_norm",
    r"indexer\.weights_proj": "indexer.scorer.weights_proj",
    r"indexer\.(compressor\.)?": "compressor.indexer.",
    r"\.ape$": ".position_bias",
    r"\.q_norm\.": ".q_a_norm.",
    r"\.w(q_a|q_b|kv|gate|o_a|o_b)\.": r".\1_proj.",
    r"gate\.bias": "gate.e_score_correction_bias",
    r"\.w1\.": ".gate_proj.",
    r"\.w2\.": ".down_proj.",
    r"\.w3\.": ".up_proj.",
}


def train(model, ids, steps, windows, length):
    """Each step takes so many windows of `ids` at random. The model's vectors and routing tables are its start."""
    generator = torch.Generator().manual_seed(0)
    starts = torch.randint(len(ids) - length, (steps, windows, 1), generator=generator)
    batches = ids[starts + torch.arange(length)].to(model.device)
    for parameter in model.parameters():
        if parameter.dim() > 1:
            parameter.copy_(0.02 * torch.randn(parameter.shape, generator=generator))
    parameters = list(model.requires_grad_().parameters())
    optimizer = torch.optim.AdamW(parameters, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, _LEARNING_RATE, steps, pct_start=0.1, anneal_strategy="linear", cycle_momentum=False
    )
    with ExitStack() as undo, torch.enable_grad():  # which an open engine turns off
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("high")  # TF32, which no reference may use
        layers = zip(model.model.layers, model.config.layer_types, strict=True)
        indexers = [IndexerLoss(each.self_attn, undo) for each, kind in layers if kind == "compressed_sparse_attention"]
        for batch in batches:
            out = model(batch, use_cache=False, output_router_logits=True)
            loss = torch.nn.functional.cross_entropy(out.logits[:, :-1].flatten(0, 1), batch[:, 1:].flatten())
            (loss + _BALANCE_WEIGHT * out.aux_loss + sum(each.loss for each in indexers)).backward()
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    model.requires_grad_(False)


class IndexerLoss:
    """No gradient passes through a top-k. So, as DeepSeek's did, an indexer learns to predict its layer's attention."""

    def __init__(self, attention, undo):
        indexer = attention.compressor.indexer
        undo.enter_context(indexer.register_forward_pre_hook(self._detach_inputs))
        undo.enter_context(indexer.scorer.register_forward_hook(self._keep_scores))
        undo.enter_context(attention.register_forward_hook(self._compare))

    def _detach_inputs(self, indexer, inputs):
        return tuple(each.detach() if torch.is_tensor(each) else each for each in inputs)

    def _keep_scores(self, scorer, inputs, scores):
        self._scores = scores  # [windows, tokens, entries]

    def _compare(self, attention, inputs, outputs):
        weights = outputs[1].detach()  # [windows, heads, tokens, tokens + entries]
        attended = weights[..., -self._scores.shape[-1] :].sum(1)
        among_chosen = self._scores.masked_fill(attended == 0, -1e4).log_softmax(-1)
        self.loss = -(torch.nn.functional.normalize(attended, p=1, dim=-1) * among_chosen).sum(-1).mean()


def overwrite_checkpoint(folder, model):
    """Give each tensor of the checkpoint that the model came from the model's values, in the format that it has."""
    state = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    for file in folder.glob("*.safetensors"):
        old, new = load_file(file), {}
        for name in (name for name in old if not name.endswith(".scale")):
            values, scale = _values_of(name, state), name.removesuffix("weight") + "scale"
            if scale in old:
                codes, exponents = (_mxfp4 if old[name].dtype == torch.int8 else _fp8_blocks)(values)
                new[name] = codes.view(old[name].dtype)
                new[scale] = exponents.view(torch.float8_e8m0fnu)
            else:
                new[name] = values.to(old[name].dtype)
        save_file(new, file, {"format": "pt"})


def _values_of(name, state):
    for pattern, replacement in _RENAMINGS.items():
        name = re.sub(pattern, replacement, name)
    if not (routed := re.fullmatch(r"(.*\.experts)\.(\d+)\.(\w+)_proj\.weight", name)):
        return state[name]
    experts, expert, matrix = routed[1], int(routed[2]), routed[3]
    gate, up = state[f"{experts}.gate_up_proj"][expert].chunk(2)
    return {"gate": gate, "up": up, "down": state[f"{experts}.down_proj"][expert]}[matrix]


def _mxfp4(weights):
    parts, _ = microscaled(weights, round_to_fp4, 6, "codes", "exponents")
    return parts["codes"], parts["exponents"]


def _fp8_blocks(weights):
    exponents = (block_maxima(weights, *_FP8_BLOCK) / 448).log2().ceil()
    codes, _ = round_to_fp8(weights / spread(torch.exp2(exponents), weights, *_FP8_BLOCK))
    return codes, (exponents + 127).to(torch.uint8)
