"""`ktlite bench perplexity`: how well a server's model predicts texts that come with Python, or a user's."""

import argparse
import difflib
import inspect
import json.decoder
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pydoc_data.topics import topics

from msgspec import Struct

from ktlite.errors import KtliteError
from ktlite.llm.remote import Remote

Tokenize = Callable[[str], list[int]]

_WINDOW_TOKENS = 512
_TOPICS = ("objects", "execmodel", "exceptions", "naming", "sequence-types", "typesmapping", "formatstrings", "import")
_MODULES = (argparse, difflib, json.decoder, inspect)
_CODE = slice(3000, 9000)  # characters of each module, past its opening comments
_TEXT_TOKENS = 8 * _WINDOW_TOKENS
_TEXT_CHARACTERS = 64 * _TEXT_TOKENS  # far more than those tokens take, so a huge file is not sent whole


class _Tokens(Struct):
    tokens: list[int]


class _Logprobs(Struct):
    token_logprobs: list[float | None]


class _Choice(Struct):
    logprobs: _Logprobs | None = None


class _Completion(Struct):
    choices: list[_Choice]


def windows(tokenize: Tokenize, text: str | None = None) -> Iterator[tuple[str, list[list[int]]]]:
    """The name of each text, and its windows of token ids. Each window is scored as a prompt of its own."""
    yield "prose", [tokenize(_prose(topic))[:_WINDOW_TOKENS] for topic in _TOPICS]
    yield "code", [tokenize(inspect.getsource(module)[_CODE])[:_WINDOW_TOKENS] for module in _MODULES]
    if text is not None:
        tokens = tokenize(text[:_TEXT_CHARACTERS])[:_TEXT_TOKENS]
        if len(tokens) < 2:
            raise KtliteError("The text needs at least two tokens, because nothing predicts the first.")
        yield "text", [tokens[first : first + _WINDOW_TOKENS] for first in range(0, len(tokens) - 1, _WINDOW_TOKENS)]


def score(server: Remote, model: str, window: list[int]) -> list[float]:
    """The log-probability of each token after the first."""
    body = {"model": model, "prompt": window, "max_tokens": 1, "temperature": 0, "echo": True, "logprobs": 0}
    choices = server.post("/v1/completions", body, _Completion).choices
    echoed = choices[0].logprobs.token_logprobs if choices and choices[0].logprobs else []
    logprobs = [logprob for logprob in echoed[1 : len(window)] if logprob is not None]
    if len(logprobs) != len(window) - 1:
        raise KtliteError(f"{server.url} does not give a prompt's log-probabilities for `echo` with `logprobs`.")
    return logprobs


def perplexity(logprobs: Sequence[float]) -> float:
    return math.exp(-statistics.fmean(logprobs))


def measure_perplexity(server: Remote, model: str, text: str | None) -> Iterator[str]:
    """Gives the report a line at a time."""
    texts = dict(windows(partial(_tokenize, server, model), text))
    yield f"{model} at {server.url}, in windows of {_WINDOW_TOKENS} tokens\n\ntext     tokens  perplexity"
    for name, prompts in texts.items():
        logprobs = [logprob for window in prompts for logprob in score(server, model, window)]
        yield f"{name:<7} {len(logprobs):>7} {perplexity(logprobs):>11.4f}"


def _tokenize(server: Remote, model: str, text: str) -> list[int]:
    return server.post("/tokenize", {"model": model, "prompt": text}, _Tokens).tokens


def _prose(topic: str) -> str:
    """Without its heading, and with each paragraph on one line, as most text is."""
    paragraphs = topics[topic].split("\n\n")[1:]
    return "\n\n".join(" ".join(paragraph.split()) for paragraph in paragraphs)
