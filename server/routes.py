import asyncio
from collections.abc import Callable, Sequence
from typing import TypeVar

from fastapi import APIRouter, Request
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response

from ktlite.server import dashboard
from ktlite.server.admission import Admission
from ktlite.server.backend import Backend, Conversation, Prompt, Unavailable
from ktlite.server.defaults import RequestDefaults
from ktlite.server.dialects.chat_reply import ChatReply
from ktlite.server.dialects.chat_request import ChatBody
from ktlite.server.dialects.completions import CompletionBody, CompletionReply
from ktlite.server.dialects.content import notes_for
from ktlite.server.dialects.messages_reply import MessagesReply
from ktlite.server.dialects.messages_request import MESSAGES_DEFAULTS, MessagesBody, MessagesPrompt
from ktlite.server.dialects.reply import ReplyWriter
from ktlite.server.dialects.responses_reply import ResponsesReply
from ktlite.server.dialects.responses_request import ResponsesBody
from ktlite.server.dialects.tokens import DetokenizeBody, TokenizeBody
from ktlite.server.exchange import Exchange
from ktlite.server.limits import MAX_BODY_BYTES, MAX_BODY_BYTES_WITH_IMAGES
from ktlite.server.openapi import takes
from ktlite.server.wire import JsonResponse, check_size_without_images, decode, read_json

Body = TypeVar("Body")
Result = TypeVar("Result")

router = APIRouter()


@router.post("/v1/chat/completions", openapi_extra=takes(ChatBody, streams=True))
async def chat_completions(request: Request) -> Response:
    """OpenAI's Chat Completions API."""
    return await _exchange(request, ChatBody, ChatReply)


@router.post("/v1/completions", openapi_extra=takes(CompletionBody, streams=True))
async def completions(request: Request) -> Response:
    """OpenAI's Completions API: no chat template, and no parsing of the reply."""
    return await _exchange(request, CompletionBody, CompletionReply)


@router.post("/v1/responses", openapi_extra=takes(ResponsesBody, streams=True))
async def responses(request: Request) -> Response:
    """OpenAI's Responses API, without stored state."""
    return await _exchange(request, ResponsesBody, ResponsesReply)


@router.post("/v1/messages", openapi_extra=takes(MessagesBody, streams=True))
async def messages(request: Request) -> Response:
    """Anthropic's Messages API."""
    return await _exchange(request, MessagesBody, MessagesReply)


@router.post("/v1/messages/count_tokens", openapi_extra=takes(MessagesPrompt))
async def count_tokens(request: Request) -> Response:
    """The length of a Messages prompt, as `input_tokens`."""
    conversation = await _read(request, MessagesPrompt, MessagesPrompt.conversation, lambda prompt: [prompt])
    prompt = MESSAGES_DEFAULTS.fill_prompt(_defaults(request).fill_prompt(conversation))
    with _admission(request).places(1):
        return JsonResponse({"input_tokens": len(await _backend(request).tokenize(prompt))})


@router.post("/tokenize", openapi_extra=takes(TokenizeBody))
async def tokenize(request: Request) -> Response:
    """The `tokens` and `count` of a text, or of a chat's whole prompt."""
    prompt = await _read(request, TokenizeBody, TokenizeBody.to_prompt, lambda prompt: [prompt])
    backend = _backend(request)
    with _admission(request).places(1):
        tokens = await backend.tokenize(_defaults(request).fill_prompt(prompt))
    return JsonResponse({"tokens": tokens, "count": len(tokens), "max_model_len": backend.model().max_model_len})


@router.post("/detokenize", openapi_extra=takes(DetokenizeBody))
async def detokenize(request: Request) -> Response:
    """The text of token ids, as `prompt`."""
    tokens = await _read(request, DetokenizeBody, lambda body: body.tokens, lambda tokens: [])
    with _admission(request).places(1):
        return JsonResponse({"prompt": await _backend(request).detokenize(tokens)})


@router.post("/sleep")
async def sleep(request: Request) -> Response:
    """Frees the GPU's memory, once no request is in progress. The next request wakes the server."""
    with _admission(request).places(1):
        await _backend(request).sleep()
    return JsonResponse({"asleep": True})


@router.post("/wake_up", responses={503: {"description": "Another program holds the GPU's memory"}})
async def wake_up(request: Request) -> Response:
    """Answers when the model is back on the GPU."""
    with _admission(request).places(1):
        await _backend(request).wake_up()
    return JsonResponse({"asleep": False})


@router.get("/v1/models")
async def models(request: Request) -> Response:
    """A list of the one model."""
    return JsonResponse({"object": "list", "data": [_model_entry(request)]})


@router.get("/v1/models/{name:path}")
async def model(request: Request, name: str) -> Response:
    """The one model, under any name."""
    return JsonResponse(_model_entry(request))


@router.get("/health", responses={503: {"description": "The engine is loading, stopping, dead or stuck"}})
async def health(request: Request) -> Response:
    """`status` is "ready", "loading", "stopping" or "dead"."""
    report = _admission(request).health()
    return JsonResponse({"status": report.state, "detail": report.detail}, 200 if report.state == "ready" else 503)


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request) -> Response:
    """In Prometheus's text format."""
    return Response(_admission(request).metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/about")
async def about(request: Request) -> Response:
    """The version, settings and hardware, which `ktlite bench` keeps with its results."""
    if request.app.state.about is None:
        raise HTTPException(404, "this server does not describe itself")
    return JsonResponse(await request.app.state.about())


@router.get("/", include_in_schema=False)
async def home() -> Response:
    return RedirectResponse(f".{dashboard.PATH}")  # relative, for a proxy that adds a prefix


@router.get(dashboard.PATH, response_class=HTMLResponse)
async def live_report(request: Request) -> Response:
    """Requests and the experts' placement, for a browser."""
    traffic = _admission(request).metrics.traffic
    load = dashboard.Load(_backend(request).stats(), traffic.recent, traffic.total)
    try:
        return dashboard.live(await _reports(request).page(load))
    except Unavailable as error:
        return dashboard.waiting(str(error))


@router.get("/profile")
async def profile(request: Request) -> Response:
    """Totals of routing and timing, which `ktlite report URL` reads."""
    return Response(await _reports(request).profile(), media_type="application/json")


def _reports(request: Request) -> dashboard.Reports:
    if request.app.state.reports is None:
        raise HTTPException(404, "this server keeps no profile")
    return request.app.state.reports


async def _exchange(request: Request, body_type: type[Body], writer: Callable[[Body, str], ReplyWriter]) -> Response:
    model_name = _backend(request).model().name
    reply = await _read(request, body_type, lambda body: writer(body, model_name), _prompts_of)
    return Exchange(_admission(request), reply, request.app.state.settings)


def _prompts_of(reply: ReplyWriter) -> list[Prompt]:
    return [request.prompt for request in reply.job.requests]


async def _read(
    request: Request,
    body_type: type[Body],
    translate: Callable[[Body], Result],
    prompts_of: Callable[[Result], Sequence[Prompt]],
) -> Result:
    takes_images = body_type not in (CompletionBody, DetokenizeBody)
    raw = await read_json(request, MAX_BODY_BYTES_WITH_IMAGES if takes_images else MAX_BODY_BYTES)
    can_see = _backend(request).model().can_see

    def understand() -> Result:
        with notes_for(can_see):
            result = translate(decode(raw, body_type, request.app.state.ignored_fields.log))
        images = [image for each in prompts_of(result) if isinstance(each, Conversation) for image in each.images]
        check_size_without_images(len(raw) - sum(len(image.data) for image in images))
        return result

    return await asyncio.to_thread(understand)  # a large body would hold up every stream


def _backend(request: Request) -> Backend:
    return request.app.state.backend


def _admission(request: Request) -> Admission:
    return request.app.state.admission


def _defaults(request: Request) -> RequestDefaults:
    return request.app.state.settings.defaults


def _model_entry(request: Request) -> dict[str, object]:
    info = _backend(request).model()
    return {
        "id": info.name,
        "object": "model",
        "created": request.app.state.started,
        "owned_by": "ktlite",
        "root": info.root,
        "max_model_len": info.max_model_len,
    }
