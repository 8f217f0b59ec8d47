"""Samples the GPU and the server's metrics while a sweep runs."""

import ipaddress
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from prometheus_client.parser import text_string_to_metric_families

from ktlite.errors import KtliteError
from ktlite.llm.remote import Remote
from ktlite.tools.bench.gpu import Gpu
from ktlite.tools.bench.results import CardUse, Sample

INTERVAL_S = 0.25

# Each field's scale, and its names in ktlite and vLLM, and in SGLang.
_GAUGES = {
    "cache_use_percent": (100, ("vllm:kv_cache_usage_perc", "sglang:token_usage")),
    "running": (1, ("vllm:num_requests_running", "sglang:num_running_reqs")),
    "waiting": (1, ("vllm:num_requests_waiting", "sglang:num_queue_reqs")),
}
_HITS, _USES = "ktlite_expert_hits_total", "ktlite_expert_uses_total"
_WANTED = (_HITS, _USES, *(name for _, names in _GAUGES.values() for name in names))


class Monitor:
    """`notes` says which sources are absent. A server on another machine gets no GPU figures unless `gpu` is given."""

    def __init__(self, server: Remote, gpu: int | None) -> None:
        self.case = ""  # labels the samples from now on
        self.samples: list[Sample] = []
        self.notes: list[str] = []
        self._server = server
        self.gpu = self._open_gpu(gpu)
        self._last_metrics = self._first_metrics()  # from which the next hit rate is counted
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="monitor", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._thread.join()

    @contextmanager
    def metering(self) -> Iterator[CardUse]:
        """What it gives is filled in when the block ends."""
        use = CardUse()
        first_sample = len(self.samples)
        before = self.gpu.joules() if self.gpu else None
        yield use
        if self.gpu is None:
            return
        after = self.gpu.joules()
        if before is not None and after is not None and after > before:  # the counter moves about ten times a second
            use.joules = after - before
        readings = [self.gpu.temperature(), *(sample.gpu_temperature_c for sample in self.samples[first_sample:])]
        use.hottest_c = max((reading for reading in readings if reading is not None), default=None)

    def _open_gpu(self, index: int | None) -> Gpu | None:
        try:
            if index is None and not _is_local(self._server.host):
                raise KtliteError("the server is not on loopback. If its card is in this machine, name it with --gpu")
            gpu = Gpu(index or 0)
        except KtliteError as error:
            self.notes.append(f"GPU power, temperature, load and PCIe traffic are not recorded: {error}.")
            return None
        readings = gpu.read() | {"its energy": gpu.joules()}
        if absent := [name for name, value in readings.items() if value is None]:
            self.notes.append(f"The {gpu.name} does not report {', '.join(absent)}.")
        return gpu

    def _first_metrics(self) -> dict[str, float]:
        if not (metrics := self._metrics()).keys() & _GAUGES["cache_use_percent"][1]:
            self.notes.append(f"Cache use is not recorded: {self._server.url}/metrics does not give it.")
        return metrics

    def _run(self) -> None:
        started = time.monotonic()
        while True:
            now = time.monotonic()
            fields = self.gpu.read() if self.gpu else {}
            if self._last_metrics:
                fields |= self._read_server()
            self.samples.append(Sample(seconds=now - started, case=self.case, **fields))
            if self._stopping.wait(now + INTERVAL_S - time.monotonic()):
                return

    def _read_server(self) -> dict[str, float | None]:
        metrics = self._metrics()
        before = self._last_metrics
        fields: dict[str, float | None] = {
            field: scale * metrics[name] for field, (scale, names) in _GAUGES.items() for name in metrics.keys() & names
        }
        if (uses := metrics.get(_USES, 0) - before.get(_USES, 0)) > 0:
            fields["expert_hit_percent"] = 100 * (metrics[_HITS] - before.get(_HITS, 0)) / uses
            self._last_metrics = metrics
        return fields

    def _metrics(self) -> dict[str, float]:
        """Empty if the server does not answer, which leaves a gap in the record."""
        try:
            lines = [line for line in self._server.get("/metrics").decode().splitlines() if line.startswith(_WANTED)]
            families = text_string_to_metric_families("\n".join(lines))
            return {sample.name: sample.value for family in families for sample in family.samples}
        except (KtliteError, ValueError):
            return {}


def _is_local(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified
