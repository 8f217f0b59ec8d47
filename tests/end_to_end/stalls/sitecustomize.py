"""On PYTHONPATH, this gives a scheduler a slow first prefill, and a decode step that hangs at position 200."""

import sys
import threading
import time


def install():
    from ktlite.engine.runner.decode import Decoder
    from ktlite.engine.runner.prefill import Prefiller
    from ktlite.launch.watchdog import STAGES

    STAGES["ktlite.engine.decoding"] = STAGES["ktlite.engine.decoding"]._replace(timeout_s=1)
    start, forward, delays = Decoder.start, Prefiller.forward, [4]

    def hanging_step(self, feeds, *options):
        if feeds[0].start == 200:
            threading.Event().wait()
        return start(self, feeds, *options)

    def slow_prefill(self, chunks):
        if delays and len(chunks[0].ids) == 100:
            time.sleep(delays.pop())
        return (yield from forward(self, chunks))

    Decoder.start, Prefiller.forward = hanging_step, slow_prefill


if "ktlite.launch.scheduler" in sys.orig_argv:
    install()
