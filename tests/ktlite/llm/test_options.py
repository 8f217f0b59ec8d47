import pytest

from ktlite.errors import KtliteError
from ktlite.llm.options import chat_job, completion_job

SCHEMA = {"type": int}


@pytest.mark.parametrize(
    "options",
    [
        {"tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "f", "schema": SCHEMA}}},
    ],
)
def test_a_schema_that_is_not_json_is_refused(options):
    with pytest.raises(KtliteError, match="not JSON serializable"):
        chat_job("Hi", options)


@pytest.mark.parametrize("token", [7, "7"])
def test_logit_bias_takes_ids_as_numbers_and_as_the_http_api_spells_them(token):
    assert completion_job("Hi", {"logit_bias": {token: 2}}).requests[0].sampling.logit_bias == {7: 2}


@pytest.mark.parametrize("job", [chat_job, completion_job])
def test_a_limit_of_minus_one_is_none_as_in_the_http_api(job):
    assert job("Hi", {"max_tokens": -1}).requests[0].max_tokens >= 1 << 30
