from fastapi import APIRouter, Request
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.responses import HTMLResponse, PlainTextResponse, Response

from ktlite.server import dashboard
from ktlite.server.backend import Backend, Unavailable
from ktlite.server.dialects.chat_reply import ChatReply
from ktlite.server.dialects.chat_request import ChatBody
from ktlite.server.dialects.completions import CompletionBody, CompletionReply
from ktlite.server.dialects.messages_reply import MessagesReply
from ktlite.server.dialects.messages_request import MessagesBody, MessagesPrompt
from ktlite.server.dialects.reply import ReplyWriter
from ktlite.server.dialects.responses_reply import ResponsesReply
from ktlite.server.dialects.responses_request import ResponsesBody
from ktlite.server.dialects.tokens import DetokenizeBody, TokenizeBody
from ktlite.server.exchange import Exchange
from ktlite.server.generation import require_ready
from ktlite.server.openapi import takes
from ktlite.server.wire import JsonResponse, read_body

router = APIRouter()


@router.post("/v1/chat/completions", openapi_extra=takes(ChatBody, streams=True))
async def chat_completions(request: Request) -> Response:
    """OpenAI's Chat Completions API."""
    return _exchange(request, ChatReply(await read_body(request, ChatBody), _model_name(request)))


@router.post("/v1/completions", openapi_extra=takes(CompletionBody, streams=True))
async def completions(request: Request) -> Response:
    """OpenAI's Completions API: no chat template, and no parsing of the reply."""
    return _exchange(request, CompletionReply(await read_body(request, CompletionBody), _model_name(request)))


@router.post("/v1/responses", openapi_extra=takes(ResponsesBody, streams=True))
async def responses(request: Request) -> Response:
    """OpenAI's Responses API, without stored state."""
    return _exchange(request, ResponsesReply(await read_body(request, ResponsesBody), _model_name(request)))


@router.post("/v1/messages", openapi_extra=takes(MessagesBody, streams=True))
async def messages(request: Request) -> Response:
    """Anthropic's Messages API."""
    return _exchange(request, MessagesReply(await read_body(request, MessagesBody), _model_name(request)))


@router.post("/v1/messages/count_tokens", openapi_extra=takes(MessagesPrompt))
async def count_tokens(request: Request) -> Response:
    """The length of a Messages prompt, as `input_tokens`."""
    conversation = (await read_body(request, MessagesPrompt)).conversation()
    return JsonResponse({"input_tokens": len(await _ready_backend(request).tokenize(conversation))})


@router.post("/tokenize", openapi_extra=takes(TokenizeBody))
async def tokenize(request: Request) -> Response:
    """The `tokens` and `count` of a text, or of a chat's whole prompt."""
    prompt = (await read_body(request, TokenizeBody)).to_prompt()
    backend = _ready_backend(request)
    tokens = await backend.tokenize(prompt)
    return JsonResponse({"tokens": tokens, "count": len(tokens), "max_model_len": backend.model().max_model_len})


@router.post("/detokenize", openapi_extra=takes(DetokenizeBody))
async def detokenize(request: Request) -> Response:
    """The text of token ids, as `prompt`."""
    body = await read_body(request, DetokenizeBody)
    return JsonResponse({"prompt": await _ready_backend(request).detokenize(body.tokens)})


@router.get("/v1/models")
async def models(request: Request) -> Response:
    """A list of the one model."""
    return JsonResponse({"object": "list", "data": [_model_entry(request)]})


@router.get("/v1/models/{name:path}")
async def model(request: Request, name: str) -> Response:
    """The one model, under any name."""
    return JsonResponse(_model_entry(request))


@router.get("/health", responses={503: {"description": "The engine is loading, dead or stuck"}})
async def health(request: Request) -> Response:
    """`status` is "ready", "loading" or "dead"."""
    report = _backend(request).health()
    return JsonResponse({"status": report.state, "detail": report.detail}, 200 if report.state == "ready" else 503)


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request) -> Response:
    """In Prometheus's text format."""
    return Response(request.app.state.metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get(dashboard.PATH, response_class=HTMLResponse)
async def live_report(request: Request) -> Response:
    """The expert-placement report, for a browser."""
    try:
        return dashboard.live(await _reports(request).page())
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


def _exchange(request: Request, reply: ReplyWriter) -> Response:
    return Exchange(request.app.state.admission, reply, request.app.state.settings)


def _backend(request: Request) -> Backend:
    return request.app.state.backend


def _ready_backend(request: Request) -> Backend:
    require_ready(backend := _backend(request))
    return backend


def _model_name(request: Request) -> str:
    return _backend(request).model().name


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
