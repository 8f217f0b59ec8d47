"""A real server under mixed load, with its pool killed or frozen now and then."""

import asyncio
import itertools
import re
import signal
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from tests.end_to_end.servers import serving, wait_until
from tests.end_to_end.tiny_model import EXACT, write_chat_model
from tests.soak.cases import catalogue
from tests.soak.clients import Clients

CLIENTS = 128

_SMALL_CACHE = ("--max-model-len", 512, "--prefill-chunk", 128, "--cache-ram", 0.01, "--cache-dir-size", 0.02)
_GROWTH_MB, _GROWTH_DESCRIPTORS = 24, 4
_GAUGES = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")


class Report(NamedTuple):
    figures: dict
    faults: list


def soak(minutes, device, ram_experts="auto"):
    with tempfile.TemporaryDirectory() as scratch:
        model, cache = write_chat_model(Path(scratch) / "model"), Path(scratch) / "cache"
        flags = (*EXACT, *_SMALL_CACHE, "--cache-dir", cache, "--device", device, "--cpu-threads", 1)
        flags += ("--ram-experts", ram_experts)
        with serving(model, *flags) as server:
            run = _Run(server, minutes)
            try:
                asyncio.run(run.load())
                run.check_books()
                with server.leaving_nothing():
                    server.process.terminate()
            except Exception as error:
                error.add_note(f"The server's log ends:\n{server.log[-4000:]}")
                raise
            run.check_log(device)
    return Report(run.figures, run.faults)


class _Run:
    def __init__(self, server, minutes):
        self._server, self._seconds = server, 60 * minutes
        self._clients = Clients(server.url, catalogue(min(15 * max(round(minutes), 1), 150)))
        self._processes = {"server": server.family()[0], "scheduler": server.scheduler}
        self._memory = {name: [] for name in self._processes}
        self._descriptors = server.scheduler.num_fds()
        self.figures, self.faults = {"pools killed or frozen": 0}, self._clients.faults

    async def load(self):
        await self._clients.learn_answers()
        started = time.monotonic()
        chores = [asyncio.create_task(self._strike_pools()), asyncio.create_task(self._sample_memory())]
        await self._clients.run(CLIENTS, self._seconds)
        await asyncio.gather(*chores)
        self.figures |= {"seconds": round(time.monotonic() - started), **self._clients.counts}

    def check_books(self):
        """An idle scheduler also audits its cache, and would exit if a page were lost."""
        wait_until(lambda: not any(map(self._server.metrics().get, _GAUGES)))
        metrics = self._server.metrics()
        for name in ("generated_tokens", "prompt_tokens", "cached_prompt_tokens", "expert_promotions"):
            self.figures[name.replace("_", " ")] = count = int(metrics[f"ktlite_{name}_total"])
            self._require(count > 0, f"there were no {name}")
        self.figures["experts read from the files"] = int(metrics["ktlite_expert_disk_reads_total"])
        for name, samples in self._memory.items():
            # The first half is for buffers and caches to fill.
            middle, end = (statistics.median(samples[round(len(samples) * at) :][:6]) for at in (0.5, 0.95))
            self.figures[f"{name}'s MB, halfway and at the end"] = f"{middle:.0f}, {end:.0f}"
            self._require(end - middle < _GROWTH_MB, f"the {name}'s memory grew by {end - middle:.0f} MB")
        growth = self._server.scheduler.num_fds() - self._descriptors
        self._require(growth <= _GROWTH_DESCRIPTORS, f"the scheduler has {growth} more files open")

    def check_log(self, device):
        log = self._server.log
        endings = Counter(re.findall(r" server: (\S+): (?:queued |\d+ prompt tokens, no first token)", log))
        admitted = re.findall(r" scheduler: (\S+): \d+ prompt tokens", log)
        unended = [name for name in {*admitted, *endings} if endings[name] != 1]
        self.figures["requests with exactly one ending"] = len(endings) - len(unended)
        self._require(admitted and not unended, f"not exactly one ending in the log: {unended[:5]}")
        replaced = log.count("starting another")
        self._require(replaced == self.figures["pools killed or frozen"], f"{replaced} pools were replaced")
        self._require(device == "cpu" or "CUDA graphs need" not in log, "decode ran without graphs")
        self._require(self._server.process.returncode == 0, "the server did not exit with status 0")
        self.faults += re.findall(r"^.* ERROR .*|^Traceback.*", log, re.MULTILINE)

    async def _strike_pools(self):
        interval = min(self._seconds / 4, 30)
        for fault in itertools.islice(itertools.cycle([signal.SIGKILL, signal.SIGSTOP]), self._rounds(interval) - 1):
            await asyncio.sleep(interval)
            (pool,) = await asyncio.to_thread(wait_until, lambda: self._server.pools)
            pool.send_signal(fault)
            self.figures["pools killed or frozen"] += 1

    async def _sample_memory(self):
        for _ in range(self._rounds(0.5)):
            await asyncio.sleep(0.5)
            for name, process in self._processes.items():
                self._memory[name].append(process.memory_info().rss / 1e6)

    def _rounds(self, interval):
        return round(self._seconds / interval)

    def _require(self, holds, fault):
        if not holds:
            self.faults.append(fault)
