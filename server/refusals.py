"""Errors that are answered at once. Each is logged and counted, since an agent often hides it from its user."""

import logging

from starlette.responses import Response
from starlette.types import Scope

from ktlite.server.errors import error_response, message_of, status_of

logger = logging.getLogger(__name__)

_MOST_LOGGED = 300  # characters


def refuse(scope: Scope, error: Exception) -> Response:
    scope["app"].state.admission.metrics.count_refusal(status_of(error))
    return logged_refusal(scope, error)


def logged_refusal(scope: Scope, error: Exception) -> Response:
    # Both may hold the client's text, which must not start a line of its own in the log.
    path, message = (text[:_MOST_LOGGED] for text in (scope["path"], message_of(error)))
    logger.warning("Refused %s %r with %d: %r", scope["method"], path, status_of(error), message)
    return error_response(scope["path"], error)
