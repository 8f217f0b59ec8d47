import asyncio
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import ktlite
from ktlite.llm.local import _pieces
from ktlite.server.backend import CallAbandoned
from tests.ktlite.test_waiting import Terminal
from tests.server.live_server import wait_until
from tests.server.scripted_backend import TWO_CALLS, finish

SMALL = {"device": "cpu", "cpu_threads": 1, "max_model_len": 2048, "max_num_seqs": 2}


@pytest.fixture(scope="module")
def llm(counter):
    # Made on a thread that then ends, which must not take the scheduler with it.
    with ThreadPoolExecutor(1) as thread:
        model = thread.submit(ktlite.LLM, counter, **SMALL).result()
    with model:
        yield model


def children():
    return {child for child in psutil.Process().children(recursive=True) if child.status() != psutil.STATUS_ZOMBIE}


def words(first, count):
    return [f"w{token}" for token in range(first, first + count)]


def test_generate(llm):
    reply = llm.generate("w500 w501", max_tokens=3, logprobs=True)
    assert (str(reply).split(), reply.tokens) == (words(502, 3), [502, 503, 504])
    assert (reply.finish_reason, reply.prompt_tokens) == ("length", 2)
    assert reply.logprobs == pytest.approx([0, 0, 0], abs=1e-3)
    assert llm.generate([500, 501], stop="w504").text.split() == words(502, 2)


def test_a_reply_is_unlimited_by_default(llm):
    reply = llm.generate("w4075")
    assert (reply.tokens, reply.finish_reason) == ([*range(4076, 4096), 0, 1], "stop")


def test_a_batch_keeps_its_order(llm):
    replies = llm.generate(["w10", [20], "w30 w40", "w50"], max_tokens=2)
    assert [reply.tokens for reply in replies] == [[11, 12], [21, 22], [41, 42], [51, 52]]
    assert llm.generate([]) == []


def test_a_seed_repeats_a_sample(llm):
    first, again, other = (llm.generate("w10", max_tokens=4, temperature=100, seed=seed).tokens for seed in (1, 1, 2))
    assert first == again != other


def test_chat(llm):
    reply = llm.chat("w100", max_tokens=4)
    assert (reply.reasoning.split(), reply.text.split()) == (["w6"], words(8, 2))
    turns = [{"role": "user", "content": "w100"}, reply.message, {"role": "user", "content": "w200"}]
    longer, shorter = llm.chat([turns, "w100"], max_tokens=2, thinking=False)
    assert (longer.reasoning, longer.text.split()) == ("", words(8, 2))
    assert longer.prompt_tokens == shorter.prompt_tokens + 7  # w8 w9 end user w200 assistant </think>


def test_a_stream_ends_with_the_whole_reply(llm):
    *pieces, last = llm.stream_chat("w100", max_tokens=4)
    assert [(piece.reasoning.strip(), piece.text.strip()) for piece in pieces][2:] == [("", "w8"), ("", "w9")]
    assert last.reply.text == "".join(piece.text for piece in pieces)


@pytest.mark.parametrize(
    ("ask", "line"),
    [
        (lambda llm: llm.generate(["w10", "w20"], max_tokens=1), "Generating: 0 of 2 replies, "),
        (lambda llm: list(llm.stream_chat("w10", max_tokens=1)), "Waiting for the first token: "),
    ],
)
def test_a_long_wait_shows_on_stderr_alone(llm, monkeypatch, capsys, ask, line):
    terminal = Terminal()
    is_shown = threading.Event()
    submit = llm._engine._client._link.submit

    async def submit_late(request):
        await asyncio.to_thread(is_shown.wait, 30)
        await submit(request)

    monkeypatch.setattr(llm._engine._client._link, "submit", submit_late)
    monkeypatch.setattr("ktlite.llm.local._QUIET_S", 0)
    monkeypatch.setattr(sys, "stderr", terminal)
    with ThreadPoolExecutor(1) as thread:
        answer = thread.submit(ask, llm)
        wait_until(lambda: terminal.screen()[0].startswith(line))
        is_shown.set()
        assert len(answer.result()) == 2
    assert terminal.screen() == [""] and not capsys.readouterr().out


def test_tool_calls_are_gathered():
    *_, last = _pieces(TWO_CALLS)
    calls = last.reply.message["tool_calls"]
    assert [(call["id"], json.loads(call["function"]["arguments"])["city"]) for call in calls] == [
        ("call_a", "Paris"),
        ("call_b", "Rome"),
    ]


def test_calls_stream_and_the_reply_lists_only_whole_ones():
    *pieces, last = _pieces([*TWO_CALLS[:-1], CallAbandoned(), *finish("length")])
    streamed = [piece.tool_call for piece in pieces if piece.tool_call]
    assert [piece.arguments for piece in streamed if piece.id == "call_a"] == ["", '{"city": ', '"Paris"}']
    assert [call["id"] for call in last.reply.tool_calls] == ["call_a"]


def test_leaving_a_stream_stops_it(llm):
    running = llm._engine._client.stats
    for _ in llm.stream_generate("w10"):
        wait_until(lambda: running().running == 1)
        break
    wait_until(lambda: running().running == 0, seconds=5)


def test_it_works_inside_an_event_loop_and_from_threads(llm):
    async def notebook_cell():
        return llm.generate("w10", max_tokens=1).tokens

    assert asyncio.run(notebook_cell()) == [11]
    with ThreadPoolExecutor(3) as threads:
        replies = threads.map(lambda token: llm.generate([token], max_tokens=1).tokens, [20, 30, 40])
    assert list(replies) == [[21], [31], [41]]


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda llm: llm.generate("w10", max_token=1), "nearest is 'max_tokens'"),
        (lambda llm: llm.generate("w10", thinking=False), "no option 'thinking'"),
        (lambda llm: llm.generate("w10", temperature=-1), "temperature"),
        (lambda llm: llm.generate([4096]), "4096"),
        (lambda llm: llm.generate(None), "prompt"),
        (lambda llm: llm.generate(["w10", "w10 " * 3000]), "3000 tokens"),
        (lambda llm: llm.stream_chat([{"role": "narrator"}]), "narrator"),
    ],
)
def test_bad_requests_name_their_cause(llm, ask, message):
    with pytest.raises(ktlite.KtliteError, match=message):
        ask(llm)


@pytest.mark.parametrize(
    ("settings", "message"), [({"gpu_expert": 1}, "gpu_experts"), ({"port": 1}, "only `ktlite serve`")]
)
def test_bad_settings(counter, settings, message):
    with pytest.raises(ktlite.KtliteError, match=message):
        ktlite.LLM(counter, **settings)


def test_a_failed_start_leaves_no_process(counter):
    before = children()
    with pytest.raises(ktlite.KtliteError, match="8192"):
        ktlite.LLM(counter, **SMALL | {"max_model_len": 10**6})
    assert children() == before


def test_a_dead_scheduler_ends_the_reply_and_a_closed_model_refuses(llm, counter):
    """The module's last use of its model."""
    stream = llm.stream_generate("w10")
    next(stream)
    [scheduler] = [child for child in children() if str(counter) in " ".join(child.cmdline())]
    scheduler.kill()
    with pytest.raises(ktlite.KtliteError, match="SIGKILL"):
        list(stream)
    llm.close()
    with pytest.raises(ktlite.KtliteError, match="closed"):
        llm.generate("w10")


def test_a_script_needs_no_main_guard_no_close_and_no_torch(counter, tmp_path):
    script = f"""
import sys, psutil, ktlite
assert not {{"msgspec", "numpy"}} & set(sys.modules)
llm = ktlite.LLM({str(counter)!r}, **{SMALL})
unfinished = llm.stream_generate("w10")
print(next(unfinished).text.strip(), "torch" in sys.modules, *(each.pid for each in psutil.Process().children(True)))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    word, has_torch, *children = result.stdout.split()
    assert (word, has_torch) == ("w11", "False")
    assert "Traceback" not in result.stderr
    left = [psutil.Process(int(pid)).status() for pid in children if psutil.pid_exists(int(pid))]
    assert children and set(left) <= {psutil.STATUS_ZOMBIE}
