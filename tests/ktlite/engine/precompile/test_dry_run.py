import os
import weakref
from unittest.mock import patch

from ktlite.engine import assembly, loading
from ktlite.engine.precompile.variants import Variant
from tests.checkpoints import random_ids, transformers_logits, write_v4
from tests.ktlite.engine.harness import largest_error, running
from tests.ktlite.engine.precompile.stand_in_card import in_compiling_process, insert_card, started
from tests.ktlite.engine.runner.test_self_check import INDEXER, WITH_DSPARK


def _names(variants):
    return {(source.name, source.hash(), str(options)) for source, _, options in variants}


def _first_start(folder, cache):
    os.environ["TRITON_CACHE_DIR"] = str(cache)
    insert_card()
    states = []

    def make_state(*arguments, make=loading.State):
        state = make(*arguments)
        states.append(weakref.ref(state))
        return state

    def leaving_no_trace(compilers, run_dry, host, placement, *rest, compile_ahead=assembly.compile_ahead):
        mailbox = host.mailbox.memory.tobytes()
        compile_ahead(compilers, run_dry, host, placement, *rest)
        assert [state() for state in states] == [None]
        assert not placement.scores.any()
        assert host.mailbox.memory.tobytes() == mailbox
        assert not host.mailbox_pinned

    with (
        patch.object(loading, "State", make_state),
        patch.object(assembly, "compile_ahead", leaving_no_trace),
        started(folder, speculate="auto", max_model_len=256) as (harness, ahead, asked),
    ):
        runner = harness.engine.runner
        del runner.prefiller.forward, runner.decoder.start  # the harness records requests, and a warm-up is none
        runner.warm_up()
    return _names(ahead), _names(asked)


def test_a_dry_run_finds_just_the_variants_of_the_true_start_and_leaves_no_trace(tmp_path):
    folder = write_v4(tmp_path / "model", **WITH_DSPARK, **INDEXER)
    ahead, asked = in_compiling_process(_first_start, folder, tmp_path / "cache")
    assert ahead == asked
    assert {"_post_misses", "_fetch_experts", "pairs_down"} <= {name for name, _, _ in ahead}


def _later_start(folder):
    insert_card()
    with patch.object(Variant, "is_cached", return_value=True) as is_cached, started(folder) as (_, ahead, asked):
        return len(ahead), is_cached.call_count, len(asked)


def test_a_dry_run_ends_early_if_the_kernels_are_cached(granite_folder):
    to_compile, looked_up, needed = in_compiling_process(_later_start, granite_folder)
    assert to_compile == 0
    assert 0 < looked_up < needed


def test_a_dry_run_that_fails_costs_only_a_warning(granite_folder, caplog):
    ids = random_ids(20)
    with (
        patch.object(assembly, "_runs_triton", lambda device: True),
        patch.object(loading, "BlankWeights", side_effect=MemoryError("no room")),
        running(granite_folder) as harness,
    ):
        assert largest_error(harness.logits_of(ids, 15), transformers_logits(granite_folder, ids)) < 1e-4
    assert "compiled one by one" in caplog.text
    assert "no room" in caplog.text
