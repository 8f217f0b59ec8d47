import inspect
import re

import pytest
import torch
from click.testing import CliRunner

from cpu_experts.pool.pools import Pools
from ktlite.cli.bench import command
from ktlite.tools.bench.kernels import card, run
from ktlite.tools.bench.kernels.attention import Layer, attention_cases
from ktlite.tools.bench.kernels.attention_v41 import V41Layer
from ktlite.tools.bench.kernels.cases import FLASH, row
from ktlite.tools.bench.kernels.linear_attention import linear_attention_cases
from ktlite.tools.bench.kernels.products import product_cases
from tests.ktlite.experts.shapes import mxfp4_shape


def rows_of(report):
    """Microseconds, GB/s and percent of the limit, by the case's name."""
    found = re.findall(r"^  (\S.*?) +([\d.]+) +([\d.]+) +(\d+)%", report, re.MULTILINE)
    return {name: tuple(map(float, figures)) for name, *figures in found}


def test_a_row_gives_the_rate_beside_the_limit():
    assert row("name", 20e-6, 10e6, 2000e9, 4_000_000_000).split() == ["name", "20.0", "500.0", "25%", "200.0"]


def test_the_pools_are_timed_without_a_gpu(monkeypatch):
    monkeypatch.setattr(run, "FLASH", mxfp4_shape(1, 24, top_k=6, hidden=4096, inter=2048, limit=10))
    expert_bytes = 3 * 256 * 128 * 9 // 16 + 4 * (128 + 128 + 256)
    flags = [
        "--device",
        "cpu",
        "--cpu-threads",
        "1",
        "--tokens",
        "4,200",
        "--format",
        "nvfp4",
        "--experts",
        "256x128x2",
    ]
    monkeypatch.setattr("ktlite.tools.bench.kernels.pool._SECONDS", 0)
    submit, submitted = Pools.submit, set()
    monkeypatch.setattr(Pools, "submit", lambda pools, tokens: (submitted.add(tokens), submit(pools, tokens)))
    result = CliRunner().invoke(command, ["kernels", *flags])
    assert 200 in submitted
    rows = rows_of(result.stdout)
    assert list(rows) == [f"pool, {n} tokens, {experts} experts" for n, experts in ((1, 1), (4, 8), (200, 24))]
    for (microseconds, rate, _), experts in zip(rows.values(), (1, 8, 24), strict=True):
        assert rate == pytest.approx(experts * expert_bytes / microseconds / 1e3, rel=0.05, abs=0.06)
    assert "plain read" in result.stdout and "No GPU is in use" in result.stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--only", "conv"], "No case"),
        (["--context", "9999999"], "too many"),
        (["--experts", "2048x500x8"], "multiples of 32"),
    ],
)
def test_impossible_cases(flags, message):
    assert message in str(CliRunner().invoke(command, ["kernels", *flags]).exception)


def test_every_gpu_case_fits_its_kernel():
    cases = product_cases([1, 17], FLASH) | {"fetch_experts": card.fetch}
    cases |= attention_cases([17], [300], Layer) | attention_cases([17], [300], V41Layer)
    cases |= linear_attention_cases([8, 2048])
    with torch.device("meta"):
        works = {name: case() for name, case in cases.items()}
    for work in works.values():
        call = work.calls[0]
        inspect.signature(call.func).bind(*call.args, **call.keywords)
    assert works["mix_experts, 1 tokens, 6 experts"].size == 6 * 13_369_344  # an expert's tensors in the checkpoint
    assert works["linear: head, 1 tokens"].size == 1_059_061_760


@pytest.mark.gpu
@pytest.mark.parametrize("only", ["experts", "wo_b", "sparse_attention 4"])
def test_the_gpu_is_timed(only):
    result = CliRunner().invoke(command, ["kernels", "--tokens", "1", "--only", only], catch_exceptions=False)
    rows = rows_of(result.stdout)
    assert rows and all(only in name and rate > 0 for name, (_, rate, _) in rows.items())
