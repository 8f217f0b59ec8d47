from msgspec.structs import replace

from ktlite.config import load_config
from ktlite.plan.cores import choose_cores
from ktlite.tools.synthetic.trials import Timing
from ktlite.tools.tune.run import as_toml
from ktlite.tools.tune.search import search
from tests.ktlite.experts.shapes import mxfp4_shape
from tests.ktlite.plan.machines import machine

TWO_NODES = machine(24, nodes=2, cores=18, gpu_node=0)


class Modelled:
    """Times pools by a formula: a node's bandwidth, and a cost for each thread beyond those that fill it."""

    def __init__(self, bandwidths, filling):
        self.bandwidths, self.filling = bandwidths, filling

    def cores(self, config):
        return choose_cores(config, TWO_NODES, mxfp4_shape(43, 256, 6, 4096, 2048, 10.0))

    def time_pools(self, config, seconds):
        cores, laps = self.cores(config), []
        for pool, width in zip(cores.pools, cores.widths, strict=True):
            threads = sum(len(other.cpus) for other in cores.pools if other.node == pool.node)
            speed = self.bandwidths.get(pool.node, 1) * min(threads / self.filling, (self.filling / threads) ** 0.3)
            laps.append(width / (speed * len(pool.cpus) / threads))
        return Timing(1 / max(laps), tuple(laps))


def best_cores(trials, seconds=120):
    findings = search(load_config(), TWO_NODES, trials, seconds, lambda trial: None)
    return trials.cores(findings.best.config), findings


def test_finds_fewer_threads_and_uneven_shares():
    cores, _ = best_cores(Modelled({0: 50, 1: 150}, filling=8))
    assert [len(pool.cpus) for pool in cores.pools] == [8, 9]
    assert cores.widths[0] in (512, 544)


def test_finds_that_second_threads_help():
    cores, _ = best_cores(Modelled({0: 100, 1: 100}, filling=36))
    assert [len(pool.cpus) for pool in cores.pools] == [32, 36]


def test_out_of_time_it_keeps_the_plan_and_says_what_it_left():
    trials = Modelled({0: 50, 1: 150}, filling=8)
    cores, findings = best_cores(trials, seconds=0)
    assert cores.widths == trials.cores(load_config()).widths
    assert len(findings.trials) == 1 and "one pool" in findings.skipped


def test_a_layout_that_is_no_faster_leaves_the_default():
    _, findings = best_cores(Modelled({0: 17, 1: 17}, filling=16))
    assert findings.best is findings.trials[0] and len(findings.trials) > 5


def test_the_file_reads_back_as_the_same_config(tmp_path):
    config = replace(
        load_config(model='C:\\a "b" é', allowed_host=["a", "b"], huge_pages=False, promotion={"margin": 0.5}),
        pools=best_cores(Modelled({0: 50, 1: 150}, filling=8))[1].best.config.pools,
    )
    (tmp_path / "tuned.toml").write_text("\n".join(as_toml(config)))
    assert load_config(tmp_path / "tuned.toml") == config
