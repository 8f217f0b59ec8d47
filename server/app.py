import time
from collections.abc import Awaitable, Callable, Mapping
from functools import cache, partial

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from ktlite.server.admission import Admission
from ktlite.server.backend import Backend, BackendError
from ktlite.server.dashboard import Reports
from ktlite.server.foreign import IgnoredFields
from ktlite.server.guard import Guard, listed_origins
from ktlite.server.openapi import describe
from ktlite.server.refusals import refuse
from ktlite.server.routes import router
from ktlite.server.settings import ServerSettings


def create_app(
    backend: Backend,
    settings: ServerSettings,
    reports: Reports | None = None,
    about: Callable[[], Awaitable[Mapping[str, object]]] | None = None,
) -> FastAPI:
    """Run it on the backend's event loop. It may listen while the model loads."""
    # FastAPI's documentation pages would load scripts from the internet.
    app = FastAPI(title="ktlite", version="1", docs_url=None, redoc_url=None)
    app.state.backend = backend
    app.state.settings = settings
    app.state.reports = reports
    app.state.about = about
    app.state.ignored_fields = IgnoredFields()
    app.state.started = int(time.time())
    app.state.admission = Admission(backend, settings)
    app.include_router(router)
    app.openapi = cache(partial(describe, app))  # type: ignore[method-assign]

    for kind in (BackendError, HTTPException, Exception):
        app.add_exception_handler(kind, _answer_error)
    app.add_middleware(Guard, settings=settings)
    if origins := listed_origins(settings):
        # Outside the guard, because a browser's preflight carries no key.
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"])
    return app


async def _answer_error(request: Request, error: Exception) -> Response:
    return refuse(request.scope, error)
