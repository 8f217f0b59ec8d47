import logging
from collections.abc import Generator
from typing import Any

import click

from ktlite.cli.flags import config_flags, given_flags
from ktlite.llm.remote import Remote
from ktlite.llm.replies import Piece
from ktlite.llm.terminal import Ask, Message, converse
from ktlite.logs import start_logging

_OPTIONS = ("thinking", "temperature", "max_tokens")  # of each request; the other flags are settings


@click.command("chat")
@click.option("--system", metavar="TEXT", help="The system prompt.")
@click.option(
    "--think/--no-think", "thinking", default=None, help="Reason before answering. Default: as the model likes."
)
@click.option("--temperature", type=click.FloatRange(0), metavar="N", help="0 is greedy. Default: the model's.")
@click.option("--max-tokens", type=click.IntRange(1), metavar="N", help="The longest reply.")
@config_flags
def command(system: str | None, model: str | None, **flags: Any) -> None:
    """Talk to MODEL: the URL of a running server, or a folder, GGUF file or Hugging Face id to load."""
    settings = given_flags(flags)
    options: dict[str, Any] = {name: settings.pop(name) for name in _OPTIONS if name in settings}
    if model and "://" in model:
        if settings:
            flag = next(iter(settings)).replace("_", "-")
            raise click.UsageError(f"--{flag} is for loading a model, and {model} has loaded its own.")
        converse(_asker(Remote(model), options), system)
        return
    start_logging("chat")
    logging.getLogger().setLevel(logging.WARNING)  # a line for each request would break into the conversation
    from ktlite.llm.local import LLM

    with LLM(model, **settings) as llm:
        converse(lambda messages: llm.stream_chat(messages, **options), system)


def _asker(server: Remote, options: dict[str, Any]) -> Ask:
    body = {**options, "model": server.first_model()}
    if "thinking" in body:  # templates know the switch by either name
        body["chat_template_kwargs"] = dict.fromkeys(("thinking", "enable_thinking"), body.pop("thinking"))

    def ask(messages: list[Message]) -> Generator[Piece, None, None]:
        for chunk in server.stream("/v1/chat/completions", body | {"messages": messages}):
            yield from (choice.piece for choice in chunk.choices)

    return ask
