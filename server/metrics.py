from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ktlite.server.backend import Backend, Finish, Health, Stats
from ktlite.server.traffic import Tally, Traffic

# A cold prompt of several hundred thousand tokens takes many minutes.
REQUEST_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800)
TOKEN_BUCKETS = (0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5)


class Metrics:
    """In a registry of its own, so that two servers can share a process."""

    def __init__(self, backend: Backend, health: Callable[[], Health]) -> None:
        self._backend = backend
        self._registry = CollectorRegistry()
        self._registry.register(EngineCollector(backend, health))
        self.traffic = Traffic()
        self._refusals = self._counter("refused_requests", "Requests that got an error at once, by status", "status")
        self._loops = self._counter("looping_replies", "Replies that fell into an exact loop")
        self._queue = self._histogram("queue_time", "Until the engine took a reply on", REQUEST_BUCKETS)
        self.replies = self._counter("replies", "Replies, by API and ending", "api", "ending")
        self._prompt_tokens = self._counter("prompt_tokens", "Prompt tokens of finished replies")
        self._cached_tokens = self._counter("cached_prompt_tokens", "Prompt tokens that came from the prefix cache")
        self._cache_hits = self._counter("prefix_cache_hits", "Finished replies that resumed from the prefix cache")
        self.generated_tokens = self._counter("generated_tokens", "Tokens sampled for replies that have ended")
        self._first_token = self._histogram("time_to_first_token", "From a request's arrival", REQUEST_BUCKETS)
        self._per_token = self._histogram("time_per_output_token", "Each reply's mean after its first", TOKEN_BUCKETS)
        self._duration = self._histogram("reply_duration", "From a request's arrival to its finish", REQUEST_BUCKETS)

    def count_refusal(self, status: int, requests: int = 1) -> None:
        self._refusals.labels(status).inc(requests)
        self.traffic.add(Tally(refusals=requests))

    def count_loop(self) -> None:
        self._loops.inc()
        self.traffic.add(Tally(loops=1))

    def count_first_token(self, seconds: float) -> None:
        self._first_token.observe(seconds)
        self._sample_cache_usage()

    def count_finish(self, finish: Finish, first_token_s: float, duration_s: float) -> None:
        usage = finish.usage
        self._prompt_tokens.inc(usage.prompt_tokens)
        self._cached_tokens.inc(usage.cached_tokens)
        if usage.cached_tokens:
            self._cache_hits.inc()
        self._queue.observe(finish.timing.queue_s)
        self._duration.observe(duration_s)
        if usage.decoded_tokens:
            self._per_token.observe((duration_s - first_token_s) / usage.decoded_tokens)
        self.traffic.add(Tally.of_reply(finish, first_token_s))
        self._sample_cache_usage()

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def _sample_cache_usage(self) -> None:
        self.traffic.add(Tally(most_cache_usage=self._backend.stats().cache_usage))

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"ktlite_{name}", meaning, labels, registry=self._registry)

    def _histogram(self, name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(f"ktlite_{name}_seconds", meaning, buckets=buckets, registry=self._registry)


class EngineCollector(Collector):
    def __init__(self, backend: Backend, health: Callable[[], Health]) -> None:
        self._backend = backend
        self._health = health

    def collect(self) -> Iterator[Metric]:
        stats = self._backend.stats()
        # Load generators find these three by prefix, so no other name may start like them.
        yield GaugeMetricFamily("vllm:num_requests_running", "Requests in the batch", stats.running)
        yield GaugeMetricFamily("vllm:num_requests_waiting", "Requests in the queue", stats.waiting)
        yield GaugeMetricFamily("vllm:kv_cache_usage_perc", "Share of pages in use, from 0 to 1", stats.cache_usage)

        yield GaugeMetricFamily("ktlite_ready", "1 while the engine serves", self._health().state == "ready")
        yield GaugeMetricFamily("ktlite_asleep", "1 while the GPU's memory is handed back", stats.asleep)
        yield CounterMetricFamily("ktlite_expert_uses", "Routed experts chosen", stats.expert_uses)
        yield CounterMetricFamily("ktlite_expert_hits", "Routed experts that were hot when chosen", stats.expert_hits)
        yield _share("ktlite_expert_hit_rate", stats.expert_hits, stats.expert_uses)
        yield from _tiers(stats)
        yield CounterMetricFamily("ktlite_expert_promotions", "Experts made hot", stats.promotions)
        yield CounterMetricFamily("ktlite_drafted_tokens", "Tokens proposed by speculation", stats.drafted_tokens)
        yield CounterMetricFamily("ktlite_accepted_tokens", "Drafted tokens that were kept", stats.accepted_tokens)
        yield _share("ktlite_draft_acceptance_rate", stats.accepted_tokens, stats.drafted_tokens)
        yield GaugeMetricFamily("ktlite_speculation_saved_seconds", "Negative if time was lost", stats.saved_seconds)

        repairs = CounterMetricFamily("ktlite_tool_call_repairs", "Malformed tool calls repaired", labels=["kind"])
        for kind, count in stats.repairs.items():
            repairs.add_metric([kind], count)
        yield repairs


def _tiers(stats: Stats) -> Iterator[Metric]:
    hits = CounterMetricFamily("ktlite_expert_tier_hits", "Routed experts, by where decode found them", labels=["tier"])
    for tier, count in {"gpu": stats.expert_hits, "ram": stats.expert_ram_hits, "disk": stats.expert_disk_hits}.items():
        hits.add_metric([tier], count)
    yield hits
    # No counter, since the split between the GPU and RAM is an estimate, which may be revised downwards.
    time = GaugeMetricFamily("ktlite_decode_tier_seconds", "Decode's time since start-up, by tier", labels=["tier"])
    for tier, seconds in (stats.tier_seconds | {"disk": stats.disk_seconds}).items():
        time.add_metric([tier], seconds)
    yield time
    yield CounterMetricFamily("ktlite_expert_disk_reads", "Experts read from the model's files", stats.disk_reads)


def _share(name: str, part: int, whole: int) -> Metric:
    return GaugeMetricFamily(name, "Since start-up, from 0 to 1", part / whole if whole else 0.0)
