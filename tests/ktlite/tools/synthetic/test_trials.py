from dataclasses import replace

import torch

from ktlite.config import load_config
from ktlite.engine.machine import read_machine
from ktlite.plan.machine import GB, Gpu
from ktlite.tools.synthetic.trials import Trials
from tests.ktlite.experts.shapes import mxfp4_shape


def test_beside_a_gpu_each_pool_answers_the_doorbell():
    config = load_config(pools=[{"threads": 1}, {"threads": 1}], in_process=True)
    machine = replace(read_machine(config, torch.device("cpu")), gpu=Gpu("card", 24 * GB))
    timing = Trials(mxfp4_shape(2, 8, 2, 256, 128, 10.0), machine).time_pools(config, seconds=0)
    assert timing.bandwidth > 0 and len(timing.pool_seconds) == 2 and min(timing.pool_seconds) > 0
