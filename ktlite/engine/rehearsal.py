"""A process that plans for a model of which only the headers are at hand. It writes any refusal to stdout."""

import logging
import sys

import msgspec

from cpu_experts.linux import die_with_parent
from ktlite.config import Config
from ktlite.errors import KtliteError


def _rehearse(config: Config) -> None:
    # Only now, so that the process is tied to its parent while it imports torch.
    from ktlite.engine.headers import describe_without_weights
    from ktlite.engine.machine import choose_device, read_machine
    from ktlite.plan import make_plan
    from ktlite.plan.kv_cache import choose_numerics

    model = describe_without_weights(config)
    make_plan(model, choose_numerics(model, config), config, read_machine(config, choose_device(config.device)))


if __name__ == "__main__":
    die_with_parent(int(sys.argv[1]))
    logging.disable(logging.WARNING)  # the scheduler will give the same warnings
    try:
        _rehearse(msgspec.json.decode(sys.stdin.buffer.read(), type=Config))
    except KtliteError as error:
        sys.stdout.buffer.write(str(error).encode())
        sys.exit(1)
