import pytest
import torch
from safetensors.torch import load_file

from ktlite.errors import ConfigError
from tests.checkpoints import random_ids, write_v4
from tests.ktlite.engine.harness import DEVICES, largest_error, running
from tests.ktlite.models.deepseek_v4.plain_mtp import PlainMtp


def drafts_after(harness, ids, positions, prefilled):
    """The head's output once the model has read ids[0 … t], and chosen ids[t + 1], for each t of `positions`."""
    engine, drafting, results = harness.engine, harness.engine.runner.drafting, []
    engine.speculation.drafter.may_propose = lambda sequence: False
    harness.follow(ids, prefilled)
    for position in positions:
        while not any(each.generated for each in engine.scheduler.running) or sequence_of(engine).computed <= position:
            harness.step()
            engine.speculation.drain()
        tokens, confidence = drafting.start([(sequence_of(engine).lane, position + 1, ids[position + 1])])()
        # A graph keeps only the tokens, so the logits come from running the same inputs again outside it.
        logits = drafting.head.draft(drafting.inputs.batch(drafting.inputs.ids[: drafting.head.width])).logits
        results.append((tokens[0].copy(), confidence[0].copy(), logits.cpu()))
    harness.run()
    return results


def sequence_of(engine):
    return engine.scheduler.running[0]


@pytest.mark.parametrize("device", DEVICES)
def test_dspark_matches_the_official_drafts(shared_data, device):
    folder = shared_data / "deepseek-v4/tiny-dspark"
    golden = load_file(folder / "expected.safetensors")
    ids, positions = [*golden["input_ids"].tolist(), 5], golden["draft.positions"].tolist()
    with running(folder, device=device, speculate="auto") as harness:
        # The second time, the drafts' windows come from a snapshot.
        for first in (0, next(index for index, position in enumerate(positions) if position >= 128)):
            results = drafts_after(harness, ids, positions[first:], positions[first] + 1)
            for index, (tokens, confidence, logits) in enumerate(results, first):
                assert tokens.tolist() == golden["draft.ids"][index].tolist()
                assert largest_error(logits, golden["draft.logits"][index]) < 1e-4
                assert confidence == pytest.approx(golden["draft.confidence"][index].numpy(), abs=1e-4)
        assert harness.cached("r1") == 128


@pytest.mark.parametrize("device", DEVICES)
def test_mtp_matches_a_plain_implementation(tmp_path, device):
    folder, ids, streams = write_v4(tmp_path, compress_ratios=[0, 4, 128, 0]), random_ids(150), []
    with running(folder, device=device, speculate="mtp", prefill_chunk=50) as harness:
        head = harness.engine.runner.drafting.head
        absorb = head.absorb
        head.absorb = lambda tile, means, values: (streams.append(values.cpu()), absorb(tile, means, values))
        harness.logits_of(ids, use_cache=False)
        del head.absorb
        expected = PlainMtp(folder).logits(torch.cat(streams)[:-1], ids[1:])
        for positions in ([0, 1, 5], [126, 127, 128, 140], [128, 145]):
            for position, (tokens, _, logits) in zip(
                positions, drafts_after(harness, ids[: positions[-1] + 4], positions, positions[0] + 1), strict=True
            ):
                assert largest_error(logits, expected[position : position + 1]) < 1e-4
                assert tokens.tolist() == [expected[position].argmax()]
        assert harness.cached("r3") == 128


def test_a_head_that_the_checkpoint_lacks_is_refused(v4_folder):
    with (
        pytest.raises(ConfigError, match="no draft head for --speculate dspark"),
        running(v4_folder, speculate="dspark"),
    ):
        pass
