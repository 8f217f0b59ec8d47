"""A pool process: python -m cpu_experts.pool PARENT_PID SETUP. `Pools` starts it."""

import logging
import signal
import sys

from cpu_experts.linux import die_with_parent
from cpu_experts.pool.protocol import decode_setup


def main(parent: str, encoded_setup: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    die_with_parent(int(parent))
    setup = decode_setup(bytes.fromhex(encoded_setup))
    logging.basicConfig(level=setup.log_level, format=f"%(asctime)s %(levelname)s pool{setup.part}: %(message)s")
    logging.getLogger("numba").setLevel(logging.WARNING)
    # Importing numba takes a while, so the process is tied to its parent first.
    from cpu_experts.pool.worker import serve

    serve(setup)


if __name__ == "__main__":
    main(*sys.argv[1:])
