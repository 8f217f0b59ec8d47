"""One kind of error, worded in each route's dialect."""

from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from ktlite.server.backend import BackendError, ContextOverflow, InvalidRequest, Unavailable
from ktlite.server.wire import JsonResponse

ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
RETRY_HEADERS = {"Retry-After": "5"}


def status_of(error: Exception) -> int:
    match error:
        case HTTPException():
            return error.status_code
        case InvalidRequest():
            return 400
        case Unavailable():
            return 503
    return 500


def message_of(error: Exception) -> str:
    match error:
        case HTTPException():
            return error.detail
        case BackendError():
            return str(error)
    return f"internal error ({type(error).__name__}); the server's log has the details"


def openai_error(error: Exception) -> dict[str, Any]:
    status = status_of(error)
    body = {
        "message": message_of(error),
        "type": "server_error" if status >= 500 else ERROR_TYPES.get(status, "invalid_request_error"),
        "param": error.param if isinstance(error, InvalidRequest) else None,
        "code": {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(status),
    }
    if isinstance(error, ContextOverflow):
        # Agents match this code and wording to decide that they should compact.
        body["code"] = "context_length_exceeded"
        body["message"] = (
            f"This model's maximum context length is {error.max_model_len} tokens. "
            f"However, your messages resulted in {error.prompt_tokens} tokens."
        )
    return {"error": body}


def anthropic_error(error: Exception) -> dict[str, Any]:
    message = message_of(error)
    if isinstance(error, ContextOverflow):
        message = f"prompt is too long: {error.prompt_tokens} tokens > {error.max_model_len} maximum"
    kind = ERROR_TYPES.get(status_of(error), "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def error_response(path: str, error: Exception) -> Response:
    status = status_of(error)
    headers = dict(RETRY_HEADERS) if status in (429, 503) else {}
    if isinstance(error, HTTPException):
        headers.update(error.headers or {})
    dialect = anthropic_error if path.startswith("/v1/messages") else openai_error
    return JsonResponse(dialect(error), status, headers)
