from prometheus_client.parser import text_string_to_metric_families

from ktlite.server.backend import Stats
from tests.server.traffic import BODIES


def samples(http):
    families = text_string_to_metric_families(http.get("/metrics").text)
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


def test_load_generators_find_one_line_for_each_gauge(http, backend):
    backend.statistics = Stats(running=3, waiting=5, cache_usage=0.25)
    lines = http.get("/metrics").text.splitlines()
    for name, value in (("num_requests_running", 3), ("num_requests_waiting", 5), ("kv_cache_usage_perc", 0.25)):
        assert [float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}")] == [value]


def test_engine_figures(http, backend):
    assert samples(http)["ktlite_expert_hit_rate",] == 0
    backend.statistics = Stats(expert_uses=8, expert_hits=6, drafted_tokens=4, accepted_tokens=1, repairs={"tag": 2})
    found = samples(http)
    assert (found["ktlite_expert_hit_rate",], found["ktlite_draft_acceptance_rate",]) == (0.75, 0.25)
    assert found["ktlite_tool_call_repairs_total", "tag"] == 2


def test_speculations_gain_may_be_negative(http, backend):
    backend.statistics = Stats(saved_seconds=-0.5)
    assert samples(http)["ktlite_speculation_saved_seconds",] == -0.5


def test_each_server_counts_its_own_replies(serve, http):
    fresh = serve()
    for client in (fresh, fresh, http):
        client.post("/v1/messages", json=BODIES["/v1/messages"])
    found = samples(fresh)
    assert found["ktlite_replies_total", "messages", "stop"] == found["ktlite_prefix_cache_hits_total",] == 2
    tokens = [found[f"ktlite_{kind}_tokens_total",] for kind in ("prompt", "cached_prompt", "generated")]
    assert tokens == [200, 120, 12]
    for latency in ("time_to_first_token", "time_per_output_token", "reply_duration"):
        assert found[f"ktlite_{latency}_seconds_count",] == 2


def test_hits_and_time_by_tier(http, backend):
    seconds = {"gpu": 3.0, "ram": 2.0, "disk": 0.5}
    backend.statistics = Stats(
        expert_hits=6, expert_ram_hits=3, expert_disk_hits=1, disk_seconds=0.5, tier_seconds=seconds
    )
    found = samples(http)
    assert [found["ktlite_expert_tier_hits_total", tier] for tier in seconds] == [6, 3, 1]
    assert {tier: found["ktlite_decode_tier_seconds", tier] for tier in seconds} == seconds
