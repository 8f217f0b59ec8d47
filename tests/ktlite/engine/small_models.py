"""The checkpoints that the engine's proofs run on, and engines with a cache of a chosen size."""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import patch

from ktlite.engine import assembly
from tests.checkpoints import write_granite, write_v4
from tests.ktlite.engine.harness import running

# A GPU keeps the usual sizes, for which its kernels are already compiled.
SMALLEST = {
    "v4": {
        "num_hidden_layers": 2,
        "compress_ratios": [4, 128],
        "hidden_size": 128,
        "num_attention_heads": 1,
        "o_groups": 1,
        "q_lora_rank": 128,
        "index_n_heads": 8,
        "index_topk": 12,
        "n_routed_experts": 6,
        "moe_intermediate_size": 128,
        "hc_sinkhorn_iters": 2,
    },
    "granite": {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1},
}


@dataclass(frozen=True)
class Model:
    family: str
    device: str
    folder: Path

    @classmethod
    def write(cls, family, device, folder, **changes):
        sizes = SMALLEST[family] if device == "cpu" else {}
        return cls(family, device, {"v4": write_v4, "granite": write_granite}[family](folder, **sizes | changes))

    @contextmanager
    def running(self, pages=None, snapshots=None, **settings):
        """`pages` and `snapshots` shrink the device's cache, as a full card would."""
        make_plan = assembly.make_plan

        def smaller_plan(*arguments, **keywords):
            plan = make_plan(*arguments, **keywords)
            device = replace(
                plan.device,
                pages=pages + 1 if pages else plan.device.pages,
                snapshots=min(snapshots or plan.device.snapshots, plan.device.snapshots),
            )
            return replace(plan, device=device)

        # A fixed split makes the same sums in every run, where measured rates would not.
        defaults = {"device": self.device, "pcie_share": 0.5, "cache_ram": 0}
        with ExitStack() as engine:
            with patch.object(assembly, "make_plan", smaller_plan):
                harness = engine.enter_context(running(self.folder, **defaults | settings))
            yield harness


def cold_logits(harness, ids):
    name = harness.add(ids, use_cache=False)
    harness.run()
    assert harness.cached(name) == 0
    return harness.logits(name).cpu()


def assert_logits(harness, name, cold):
    """Every position that the request computed, against the cold logits of the same text or of a longer one."""
    logits, first = harness.logits(name).cpu(), harness.cached(name)
    assert (logits - cold[first : first + len(logits)]).abs().max() < 1e-4


def resume(harness, ids, prefilled=None, *, cold=None, **fields):
    """Run the ids, prove their logits if there are `cold` ones, and give how many tokens came from the cache."""
    name = harness.follow(ids, prefilled or len(ids), **fields)
    harness.run()
    assert endings(harness, name) == ["length"]
    assert len(harness.logits(name)) == len(ids) - harness.cached(name)
    if cold is not None:
        assert_logits(harness, name, cold)
    return harness.cached(name)


def endings(harness, name):
    return [output.finish for output in harness.outputs[name] if output.finish]


def computed(harness, name):
    return next((each.computed for each in harness.engine.scheduler.running if each.request.id == name), 0)
