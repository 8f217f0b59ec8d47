"""The start-up check, run again with a fault in each kernel. One engine of each family serves all the tests."""

from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch

from gpu_attention.kernels import Kernels, declared_kernels
from ktlite.engine import loading
from ktlite.engine.runner.kernel_checker import require_close
from ktlite.engine.runner.self_check import check_kernels
from ktlite.errors import KtliteError
from tests.checkpoints import write_v4
from tests.ktlite.engine.harness import DEVICES, running
from tests.ktlite.engine.runner import block_faults, delta_faults, v41_faults  # noqa: F401
from tests.ktlite.engine.runner.faults import FAULTS, zeroed
from tests.ktlite.models.deepseek_v41.checkpoints import DSPARK, write_v41
from tests.ktlite.models.minimax.checkpoints import write_m3
from tests.ktlite.models.qwen3_5.checkpoints import write_qwen

# For the kernels that V4 does not call.
FAMILY_OF = {
    **dict.fromkeys(("add_rms_norm", "store_heads", "paged_attention"), "granite"),
    **dict.fromkeys(("select_blocks", "attend_blocks"), "m3"),
    **dict.fromkeys(("gated_delta_net", "apply_gate"), "qwen"),
    **dict.fromkeys(v41_faults.KERNELS, "v41"),
}
WITH_DSPARK = {"compress_ratios": [0, 4, 128, 0], "dspark_target_layer_ids": [1, 2], "dspark_markov_rank": 32}
# Flash's choice of entries. The context is far too short for the indexer to have one of its own.
INDEXER = {"index_topk": 512, "index_n_heads": 16}
TWO_LEVELS = {"index_topk": 32, "candidate_topk_blocks": 64, "candidate_block_size": 2, "index_head_dim": 64}


class Started(NamedTuple):
    """An engine that has passed its check, and the arguments of that."""

    runner: object
    checker: object
    dtype: torch.dtype

    def check_with(self, **faults):
        chosen = self.checker._chosen
        faulty = {name: partial(fault, getattr(chosen, name)) for name, fault in faults.items()}
        try:
            with patch.dict(vars(chosen), faulty), torch.no_grad():
                check_kernels(*self)
        finally:
            self.runner.experts.host.pools.wait()
            self.runner.experts.decode.recover()


@contextmanager
def started(folder, device):
    # --debug-numerics keeps decode out of graphs, which would go on replaying the right kernels.
    settings = {"precision": "fast", "speculate": "auto", "pcie_share": 0.5, "dispatch": "doorbell"}
    with (
        patch.object(loading, "check_kernels", wraps=check_kernels) as check,
        running(folder, device=device, debug_numerics=True, **settings) as harness,
    ):
        runner = harness.engine.runner
        del runner.prefiller.forward, runner.decoder.start  # the harness records requests, and the check is none
        yield Started(*check.call_args.args)


@pytest.fixture(scope="module", params=DEVICES)
def engines(request, tmp_path_factory, granite_folder):
    v4_folder = write_v4(tmp_path_factory.mktemp("dspark"), **WITH_DSPARK, **INDEXER)
    with ExitStack() as stack:
        folders = {"v4": v4_folder, "granite": granite_folder, "m3": write_m3(tmp_path_factory.mktemp("m3"))}
        folders["qwen"] = write_qwen(tmp_path_factory.mktemp("qwen"))
        folders["v41"] = write_v41(tmp_path_factory.mktemp("v41"), **DSPARK, **TWO_LEVELS)
        yield {family: stack.enter_context(started(folder, request.param)) for family, folder in folders.items()}


def test_every_kernel_has_a_fault():
    assert FAULTS.keys() == declared_kernels().keys()


@pytest.mark.parametrize(
    ("name", "fault"),
    [pytest.param(name, fault, id=f"{name}-{fault.__name__}") for name in declared_kernels() for fault in FAULTS[name]],
)
def test_a_fault_is_caught(engines, name, fault):
    with pytest.raises(KtliteError, match=f"kernel {name} fails"):
        engines[FAMILY_OF.get(name, "v4")].check_with(**{name: fault})


def test_a_fault_in_v41s_variant_of_a_kernel_is_caught(engines):
    def reads_by_its_own_gates(kernel, streams, *rest):
        return kernel(streams, *rest)[0], kernel(streams._replace(reads=None), *rest)[1]

    with pytest.raises(KtliteError, match="kernel hyper_connect fails"):
        engines["v41"].check_with(hyper_connect=reads_by_its_own_gates)


def test_right_kernels_pass_and_all_are_reached(engines):
    reached = set()

    def right(name, kernel, *arguments):
        reached.add(name)
        return kernel(*arguments)

    for engine in engines.values():
        engine.check_with(**{name: partial(right, name) for name in declared_kernels()})
    assert reached == vars(Kernels.twins()).keys()


def test_the_tiles_of_long_prompts_are_checked_in_a_short_context(engines):
    if not engines["v4"].runner.state.pages.is_cuda:
        pytest.skip("only a GPU has such tiles")
    for tokens in (128, 1024):

        def wrong(kernel, x, *rest, tokens=tokens):
            return zeroed(kernel(x, *rest), ..., slice(-32, None)) if len(x) == tokens else kernel(x, *rest)

        with pytest.raises(KtliteError, match="kernel linear fails"):
            engines["v4"].check_with(linear=wrong)


def test_wrong_answers_from_the_pools_are_caught(engines):
    mailbox = engines["granite"].runner.experts.host.mailbox

    def spoilt(kernel, bell, out):
        is_real = bell.answers.data_ptr() == mailbox.out.ctypes.data
        kernel(bell, out.clone() if is_real else out)

    with pytest.raises(KtliteError, match="hybrid path"):
        engines["granite"].check_with(collect_answers=spoilt)


def test_weights_that_overflow_are_not_blamed_on_a_kernel(engines, caplog):
    attention = engines["v4"].runner.prefiller._model._layers[1].attention
    with (
        patch.object(attention, "_q_norm", attention._q_norm * torch.inf),
        pytest.raises(KtliteError, match="NaN or infinity on its first tokens"),
    ):
        engines["v4"].check_with()
    assert "first appears in layer 1, in the result of rms_norm" in caplog.text


def test_nan_from_a_twin_proves_nothing():
    ones, spoilt = torch.ones(3, 4), torch.ones(3, 4)
    spoilt[1, 2] = torch.nan
    with pytest.raises(KtliteError, match="fails its check"):
        require_close("It", ones, spoilt)
    with pytest.raises(KtliteError, match="NaN or infinity"):
        require_close("It", spoilt, spoilt)
