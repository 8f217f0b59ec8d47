from contextlib import ExitStack

import anthropic
import httpx
import openai
import pytest

from ktlite.server import ServerSettings
from tests.server.live_server import serving, wait_until
from tests.server.scripted_backend import ScriptedBackend


@pytest.fixture(scope="session")
def shared_server():
    backend = ScriptedBackend()
    with serving(backend, ServerSettings()) as url, httpx.Client(base_url=url, trust_env=False) as http:
        yield backend, http


@pytest.fixture
def backend(shared_server):
    backend, _ = shared_server
    backend.reset()
    yield backend
    wait_until(lambda: backend.open_streams == 0)


@pytest.fixture
def http(shared_server, backend):
    return shared_server[1]


@pytest.fixture
def serve(backend):
    """Starts another server with the given settings, and returns its client."""
    with ExitStack() as stack:

        def start(**settings):
            url = stack.enter_context(serving(backend, ServerSettings(**settings)))
            return stack.enter_context(httpx.Client(base_url=url, trust_env=False))

        yield start


@pytest.fixture(scope="session")
def sdks(shared_server):
    url = shared_server[1].base_url
    options = {"api_key": "any", "max_retries": 0, "_strict_response_validation": True}
    with (
        openai.OpenAI(base_url=str(url.join("/v1")), **options) as openai_client,
        anthropic.Anthropic(base_url=str(url), **options) as anthropic_client,
    ):
        yield openai_client, anthropic_client


@pytest.fixture
def openai_sdk(sdks, backend):
    return sdks[0]


@pytest.fixture
def anthropic_sdk(sdks, backend):
    return sdks[1]
