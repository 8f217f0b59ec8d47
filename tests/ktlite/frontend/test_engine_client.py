import asyncio
import functools
import subprocess
import sys
from contextlib import aclosing

import pytest

from ktlite.errors import KtliteError
from ktlite.frontend import link
from ktlite.messages import Failed, Output, Outputs, Status
from ktlite.server.backend import (
    BackendError,
    Candidate,
    Echo,
    GenerationRequest,
    Logprobs,
    RawPrompt,
    Unavailable,
    Usage,
)
from tests.ktlite.family.chat.checkpoints import word_level
from tests.ktlite.frontend.scripted_engine import connected


def in_a_loop(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(asyncio.wait_for(test(**fixtures), 30)))


@pytest.fixture
def serving(tmp_path):
    return functools.partial(connected, word_level(tmp_path), vocab_size=100)


async def stream(client, name="r", seed=None, prompt="w5 w6", **options):
    return (await client.prepare(GenerationRequest(prompt=RawPrompt(prompt), **options))).generate(name, seed)


async def collect(client, *arguments, **options):
    return [event async for event in await stream(client, *arguments, **options)]


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


@in_a_loop
async def test_a_request_reaches_the_scheduler_and_its_reply_comes_back(serving):
    async with serving(lambda _: [7, 8]) as (client, engine):
        await collect(client, "first")
        prefilled, *deltas, finish = await collect(client, "second", 42, cache_salt="s", cache_prompt=False)
        sent = engine.requests[-1]
    assert (sent.id, sent.prompt, sent.sampling.seed) == ("second", [5, 6], 42)
    assert (sent.cache_salt, sent.use_cache, sent.stop_tokens) == ("s", False, [1])
    assert [(delta.token, delta.text) for delta in deltas] == [(7, " w7"), (8, " w8"), (1, "")]
    assert (finish.reason, finish.usage) == ("stop", Usage(prompt_tokens=2, completion_tokens=3, cached_tokens=1))
    assert prefilled.usage == Usage(prompt_tokens=2, completion_tokens=0, cached_tokens=1)
    assert engine.aborted == []


@in_a_loop
async def test_echo_and_logprobs(serving):
    def scored(token):
        top = (Candidate(b" w%d" % token, -token / 1000), Candidate(b" w%d" % (token + 1), -(token + 1) / 1000))
        return Logprobs(top[0], top)

    async with serving(lambda _: [7]) as (client, _):
        _, echo, delta, finish = await collect(client, prompt=[5, 6], echo=True, logprobs=2, max_tokens=1)
        _, *only_scored = await collect(client, echo=True, logprobs=2, max_tokens=0)
    assert echo == only_scored[0] == Echo("w5 w6", (Logprobs(Candidate(b" w5", None)), scored(6)))
    assert (delta.logprobs, finish.reason, only_scored[1].reason) == (scored(7), "length", "length")


@in_a_loop
async def test_a_stop_string_a_closed_stream_and_a_cancelled_wait_each_abort(serving):
    async with serving(lambda _: None) as (client, engine):
        stopped = asyncio.create_task(collect(client, "stopped", stop=("w8",)))
        cancelled = asyncio.create_task(collect(client, "cancelled"))
        async with aclosing(await stream(client, "closed")) as closed:
            first = asyncio.ensure_future(anext(closed))
            await until(lambda: len(engine.requests) == 3)
            engine.send(Outputs([Output(id=name, tokens=[7, 8, 9]) for name in ("stopped", "closed", "unknown")]))
            await first
        cancelled.cancel()
        assert (await stopped)[-1].usage.completion_tokens == 2
        await until(lambda: len(engine.aborted) == 3)
    assert sorted(engine.aborted) == ["cancelled", "closed", "stopped"]


@in_a_loop
async def test_one_requests_error_spares_the_next(serving):
    async with serving(lambda request: None if request.id == "bad" else [7]) as (client, engine):
        bad = asyncio.create_task(collect(client, "bad"))
        await until(lambda: engine.requests)
        engine.send(Outputs([Output(id="bad", finish="error", error="logits are not finite")]))
        with pytest.raises(BackendError, match="not finite"):
            await bad
        assert (await collect(client))[-1].reason == "stop"


@pytest.mark.parametrize("cause", ["last words", "launcher", "garbage"])
@in_a_loop
async def test_a_failure_ends_every_open_request(serving, cause):
    async with serving(lambda _: None) as (client, engine):
        late = await stream(client, "late")
        waiting = [asyncio.create_task(collect(client, name)) for name in "ab"]
        await until(lambda: len(engine.requests) == 2)
        if cause == "launcher":
            client.fail("The scheduler hung")
        else:
            engine.send(Failed("The scheduler crashed") if cause == "last words" else {"type": "Unknown"})
        message = await client.wait_failed()
        client.fail("a later complaint")
        errors = await asyncio.gather(*waiting, anext(late), collect(client), return_exceptions=True)
        assert [(type(error), str(error)) for error in errors] == [(Unavailable, message)] * 4
        assert (client.health().state, client.health().detail) == ("dead", message)


@in_a_loop
async def test_loading_can_end_in_a_failure(serving):
    async with serving(None, ready=False) as (client, engine):
        assert (client.health().state, client.model().max_model_len) == ("loading", None)
        engine.send(Failed("a shard is missing"))
        with pytest.raises(KtliteError, match="a shard is missing"):
            await client.wait_ready()


@in_a_loop
async def test_status_feeds_the_stats_and_shutting_down_ends_open_requests(serving):
    async with serving(lambda _: None, max_model_len=64) as (client, engine):
        assert (client.health().state, client.model().max_model_len) == ("ready", 64)
        waiting = asyncio.create_task(collect(client))
        await until(lambda: engine.requests and client.silence > 0.2)
        engine.send(Status(running=3, expert_hits=7))
        await until(lambda: client.silence < 0.2 and client.stats().running)
        assert (client.stats().running, client.stats().expert_hits) == (3, 7)
        client.shutdown_engine()
        with pytest.raises(Unavailable, match="shutting down"):
            await waiting
        await until(lambda: engine.shut_down)


@in_a_loop
async def test_a_client_that_stops_reading_is_dropped_alone(serving, monkeypatch):
    monkeypatch.setattr(link, "MAX_UNREAD", 20)
    async with serving(lambda _: [7] * 200) as (client, engine):
        stalled = await stream(client, "stalled")
        await anext(stalled)
        assert len(await collect(client, "reading")) == 203
        assert engine.aborted == ["stalled"]
        backlog = []
        with pytest.raises(BackendError, match="did not read"):
            async for event in stalled:
                backlog.append(event)
        assert len(backlog) == 22


def test_the_front_end_does_not_load_torch():
    modules = "ktlite.frontend.engine_client, ktlite.models.deepseek_v4.chat, ktlite.models.granite.chat"
    loaded = subprocess.check_output([sys.executable, "-c", f"import sys, {modules}; print(*sys.modules)"], text=True)
    assert "torch" not in loaded.split()
