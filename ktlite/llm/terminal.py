"""A conversation in the terminal."""

import io
import re
import sys
import time
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from itertools import chain, islice
from typing import Any

import click

from ktlite.errors import KtliteError
from ktlite.llm.replies import Piece
from ktlite.waiting import waiting

Message = dict[str, Any]
Ask = Callable[[list[Message]], Generator[Piece, None, None]]  # gives a piece for each token, and one for the end

_FENCE = '"""'
_HELP = f"""Ctrl-C stops a reply, and Ctrl-D or /quit leaves.
/clear starts afresh, /undo takes back the last exchange, and {_FENCE} begins and ends a message of several lines."""
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model's text must not steer the terminal


def converse(ask: Ask, system: str | None) -> None:
    """Input that is no terminal is one message, and only its answer goes to stdout."""
    opening = [{"role": "system", "content": system}] if system else []
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")  # a diff or a log may hold lines in another encoding
    if not sys.stdin.isatty():
        if not (text := sys.stdin.read().strip()):
            raise KtliteError("There is no message on standard input.")
        shown: list[Piece] = []
        _show(ask([*opening, {"role": "user", "content": text}]), shown)
        _check_ending(shown)
        return
    with suppress(ImportError):
        import readline  # noqa: F401  (importing it gives `input` editing and history)
    _aside(_HELP)
    turns: list[Message] = []
    while (text := _read()) != "/quit":
        if text == "/clear":
            turns.clear()
        elif text == "/undo":
            del turns[-2:]
        elif re.fullmatch(r"/\w+", text):
            _aside(_HELP)
        elif text:
            question = {"role": "user", "content": text}
            if answer := _answer(ask, [*opening, *turns, question]):
                turns += [question, answer]


def _read() -> str:
    try:
        text = input("\n> ").strip()
        if text.startswith(_FENCE):
            while not text[len(_FENCE) :].endswith(_FENCE):
                text += "\n" + input("… ")
            text = text[len(_FENCE) : -len(_FENCE)].strip()
    except (EOFError, KeyboardInterrupt) as reason:
        click.echo()
        return "/quit" if isinstance(reason, EOFError) else ""
    return text


def _answer(ask: Ask, messages: list[Message]) -> Message | None:
    """What was shown of a stopped reply stays in the conversation. After a failure, nothing does."""
    shown: list[Piece] = []
    try:
        _aside(_show(ask(messages), shown))
        _check_ending(shown)
    except KeyboardInterrupt:
        _aside("Stopped.")
    except KtliteError as error:
        click.secho(f"Error: {error}", fg="red", err=True)
        return None
    text = "".join(piece.text for piece in shown)
    reasoning = "".join(piece.reasoning for piece in shown)
    return {"role": "assistant", "content": text, "reasoning_content": reasoning or None} if text else None


def _show(stream: Generator[Piece, None, None], shown: list[Piece]) -> str:
    """Returns a line about its speed."""
    stamps = [time.monotonic()]
    last = ""  # what was printed last: "reasoning" or "text"
    try:
        with closing(stream):
            with waiting("Waiting for the first token"):
                first = list(islice(stream, 1))
            for piece in chain(first, stream):
                stamps.append(time.monotonic())
                shown.append(piece)
                if piece.reasoning:
                    click.secho(_CONTROLS.sub("", piece.reasoning), dim=True, nl=False, err=True)
                    last = "reasoning"
                if piece.text:
                    if last == "reasoning":
                        click.echo("\n", err=True)
                    click.echo(_CONTROLS.sub("", piece.text) if sys.stdout.isatty() else piece.text, nl=False)
                    last = "text"
    finally:
        if last:
            click.echo(err=last == "reasoning")
    asked, *tokens, _ = stamps
    if len(tokens) < 2:
        return ""
    rate = (len(tokens) - 1) / (tokens[-1] - tokens[0])
    return f"{len(tokens)} tokens at {rate:.1f} a second, the first after {tokens[0] - asked:.2f} s"


def _check_ending(shown: list[Piece]) -> None:
    """A script must not take an empty output for an answer."""
    answered = any(piece.text.strip() for piece in shown)
    if any(piece.finish_reason == "length" for piece in shown):
        if not answered:
            raise KtliteError(
                "The reply reached its limit of tokens before the answer began. "
                "Raise --max-tokens, shorten the input, or use --no-think."
            )
        _aside("The answer was cut short by its limit of tokens.")
    elif not answered:
        raise KtliteError("The model ended its reply without an answer.")


def _aside(text: str) -> None:
    click.secho(text, dim=True, italic=True, err=True)
