from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from ktlite.cli.bench import command
from ktlite.tools.bench.engine import kernel_table
from ktlite.tools.synthetic import write_checkpoint

SMALL = ["--cpu-threads", "1", "--max-model-len", "256", "--prompt-tokens", "8", "--warmup", "0"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("drafts"), layers=1, experts=8, draft="mtp", draft_accuracy=1)


def engine(folder, *flags):
    return CliRunner().invoke(command, ["engine", str(folder), *SMALL, *flags])


def test_rounds_with_drafts_alternate_with_plain_ones(folder):
    result = engine(folder, "--device", "cpu", "--new-tokens", "24", "--rounds", "2", "--plain-too")
    *rounds, ratio = result.stdout.splitlines()
    assert [line.partition(":")[0] for line in rounds] == ["8x1", "8x1, plain"] * 2
    assert all(line.endswith(", counted") for line in rounds)
    assert "drafts accepted" in rounds[0] and "drafts" not in rounds[1] + rounds[3]
    assert "with drafts" in ratio


def test_the_profile_needs_a_gpu(folder):
    assert "none is in use" in str(engine(folder, "--device", "cpu", "--kernels").exception)


@pytest.mark.gpu
@pytest.mark.parametrize("new_tokens", ["1", "64"])
def test_the_profile_lists_kernels(folder, new_tokens):
    result = engine(folder, "--device", "cuda", "--new-tokens", new_tokens, "--rounds", "1", "--kernels")
    assert "scratch" in result.stdout and float(result.stdout.splitlines()[-1].removesuffix("in all")) > 0


def test_kernels_are_ranked_by_their_time_in_a_step():
    timed = [("norm", 2), ("product", 30), ("norm", 4), ("launch", 0), ("norm", 2), ("norm", 4)]
    table = kernel_table([SimpleNamespace(name=name, device_time=time) for name, time in timed], steps=2)
    assert [line.split() for line in table.splitlines()[1:]] == [
        ["15.0", "0.5", "30.0", "product"],
        ["6.0", "2.0", "3.0", "norm"],
        ["21.0", "in", "all"],
    ]
