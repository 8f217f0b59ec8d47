"""However and whenever the server ends, it says why and leaves nothing behind."""

import os
import shutil
import signal
import socket

import httpx
import psutil
import pytest

from tests.end_to_end.replies import CHAT, conversation, ending_of, events_in
from tests.end_to_end.servers import serving, wait_until
from tests.ktlite.checkpoint.editing import edit_json
from tests.ktlite.checkpoint.stand_in_hub import MODEL, serving_hub


def press_ctrl_c(server):
    os.killpg(server.process.pid, signal.SIGINT)


def terminate(server):
    server.process.terminate()


def terminate_group(server):
    """As a shell's `kill %1` does."""
    os.killpg(server.process.pid, signal.SIGTERM)


def health_before_ready(server):
    connections = psutil.Process(server.process.pid).net_connections()
    (port,) = {each.laddr.port for each in connections if each.status == psutil.CONN_LISTEN}
    response = httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False, timeout=30)
    return response.status_code, response.json()["status"]


def environment_for(hub, cache):
    settings = {"HF_ENDPOINT": hub.url, "HF_HOME": cache, "HF_HUB_CACHE": cache, "HF_HUB_OFFLINE": "0"}
    return settings | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def fetches_weights(hub, server):
    return any(name.endswith(".safetensors") for name in hub.downloads)


def plans_first(hub, server):
    return len(server.family()) == 3  # with the shell that sweeps up


@pytest.mark.parametrize(("has_begun", "end"), [(fetches_weights, press_ctrl_c), (plans_first, terminate)])
def test_during_a_download(tiny_model, tmp_path, has_begun, end):
    with serving_hub(tiny_model) as hub:
        hub.weights_flow.clear()
        with serving(MODEL, **environment_for(hub, tmp_path)) as server:
            wait_until(lambda: has_begun(hub, server), 120)
            assert health_before_ready(server) == (503, "loading")
            with server.leaving_nothing():
                end(server)
            assert "Traceback" not in server.log


@pytest.mark.parametrize("flags", [(), ("--in-process",)])
def test_ctrl_c_as_the_scheduler_starts(tiny_flags, flags):
    with serving(*tiny_flags, *flags) as server:
        server.wait_for("Starting the scheduler")
        with server.leaving_nothing():
            press_ctrl_c(server)
        assert "Traceback" not in server.log and "Ready" not in server.log


def test_sigterm_while_loading(tiny_flags):
    with serving(*tiny_flags) as server:
        wait_until(lambda: server.pools, 120)[0].suspend()  # loading now waits for it
        assert health_before_ready(server) == (503, "loading")
        with server.leaving_nothing():
            terminate(server)
        assert server.process.returncode == 0 and "Traceback" not in server.log


def test_ctrl_c_gives_an_open_request_its_ending(tiny_flags):
    with serving(*tiny_flags) as server, server.http() as http:
        body = conversation(CHAT, "Hi", 999, stream=True, ignore_eos=True)
        with server.leaving_nothing(), http.stream("POST", CHAT, json=body) as response:
            events = events_in(response.iter_lines())
            next(events)
            press_ctrl_c(server)
            (ending,) = filter(ending_of, events)
        assert "shutting down" in ending["error"]["message"]
        assert server.process.returncode == 0 and "Traceback" not in server.log


@pytest.mark.parametrize("second_signal", [False, True])
def test_sigterm_lets_a_running_reply_finish(tiny_flags, tmp_path, second_signal):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(address := str(tmp_path / "notify"))
        systemd.settimeout(500)
        with serving(*tiny_flags, NOTIFY_SOCKET=address) as server, server.http() as http:
            assert systemd.recv(100) == b"READY=1"
            body = conversation(CHAT, "Hi", 200, stream=True, ignore_eos=True)
            with server.leaving_nothing(), http.stream("POST", CHAT, json=body) as response:
                events = events_in(response.iter_lines())
                next(events)
                server.scheduler.suspend()  # so that the reply cannot end before the checks
                terminate_group(server)
                assert systemd.recv(100) == b"STOPPING=1"
                wait_until(lambda: http.get("/health").json()["status"] == "stopping")
                assert http.get("/health").status_code == http.post(CHAT, json=body).status_code == 503
                if second_signal:
                    terminate(server)
                else:
                    server.scheduler.resume()
                *_, ending = (event for event in events if event != "[DONE]")
            if second_signal:
                assert "shutting down" in ending["error"]["message"]
            else:
                assert ending["choices"][0]["finish_reason"] == "length"
                assert ending["timings"]["predicted_n"] == 200 and ending["timings"]["prompt_ms"] > 0
                assert "starting another" not in server.log  # the pools went on too
            assert server.process.returncode == 0 and "Traceback" not in server.log


def test_sigkill_of_the_parent(tiny_flags):
    with serving(*tiny_flags) as server:
        assert server.url
        (sockets,) = server.temporary.glob("ktlite*")
        assert sockets.stat().st_mode & 0o777 == 0o700 and list(sockets.iterdir())
        shared = {region.path for region in server.pools[0].memory_maps()}
        assert any("memfd:" in path for path in shared) and not any(path.startswith("/dev/shm") for path in shared)
        with server.leaving_nothing():
            server.scheduler.suspend()  # so it can have no part in the cleaning
            server.process.kill()


def refusal(*flags, **environment):
    with serving(*flags, **environment) as server:
        assert server.process.wait(120) == 1
        assert "Traceback" not in server.log and not list(server.temporary.glob("ktlite*"))
        return server.log


def test_a_port_in_use_is_the_first_and_only_message():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        (line,) = refusal("no such folder", "--port", taken.getsockname()[1]).splitlines()
    assert line.startswith("Error: Cannot listen on 127.0.0.1:")


def test_a_bad_checkpoint_is_one_message_whichever_process_finds_it(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    edit_json(folder / "config.json", lambda config: config.update(o_lora_rank=256))
    log = refusal(folder, "--device", "cpu")
    assert log.count("has the shape") == 1 and log.splitlines()[-1].startswith("Error: layers.0.attn.wo_a.weight in")
    os.truncate(shard := folder / "model-00002-of-00004.safetensors", 99999)
    (line,) = refusal(folder).splitlines()
    assert line.startswith(f"Error: {shard} is cut short")


def test_a_base_model_is_refused_before_its_download(tiny_model, tmp_path):
    with serving_hub(tiny_model) as hub:
        hub.files = {name: data.replace(b'"dtype":"I8"', b'"dtype":"F8"') for name, data in hub.files.items()}
        line = refusal(MODEL, **environment_for(hub, tmp_path)).splitlines()[-1]
        assert line.startswith(f"Error: {MODEL}/model-00002-of-00004.safetensors stores") and "base models" in line
        assert not fetches_weights(hub, None)


def test_a_folder_that_cannot_be_looked_at():
    (line,) = refusal("long" * 99).splitlines()
    assert line.startswith("Error: Cannot read longlong")
