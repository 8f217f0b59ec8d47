"""The route that tells what the server is."""

from collections.abc import Awaitable, Callable, Mapping

from fastapi import APIRouter, Request
from starlette.exceptions import HTTPException
from starlette.responses import Response

from ktlite.server.wire import JsonResponse

About = Callable[[], Awaitable[Mapping[str, object]]]  # raises `Unavailable` while the model loads

router = APIRouter()


@router.get("/about")
async def about(request: Request) -> Response:
    """The version, settings and hardware, which `ktlite bench` keeps with its results."""
    if request.app.state.about is None:
        raise HTTPException(404, "this server does not describe itself")
    return JsonResponse(await request.app.state.about())
