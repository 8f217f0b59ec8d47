import logging
from collections.abc import Generator
from functools import partial
from typing import Any

import click

from ktlite.cli.flags import config_flags, given_flags
from ktlite.config import SERVE_ONLY, load_config
from ktlite.llm.remote import Remote, names_a_server
from ktlite.llm.replies import Piece
from ktlite.llm.terminal import Ask, Message, converse
from ktlite.logs import start_logging

# These go with each request, so they also work with a running server.
_OPTIONS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "max_tokens",
    "reasoning",
    "reasoning_effort",
)


@click.command("chat")
@click.option("--system", metavar="TEXT", help="The system prompt.")
@click.option("--think/--no-think", "thinking", default=None, help="As --reasoning on and off.")
@partial(config_flags, without=SERVE_ONLY)
def command(system: str | None, thinking: bool | None, model: str | None, **flags: Any) -> None:
    """Talk to MODEL: a running server's URL or host:port, or a folder, GGUF file or Hugging Face id to load."""
    settings = given_flags(flags)
    if thinking is not None:
        settings["reasoning"] = "on" if thinking else "off"
    if model and names_a_server(model):
        if for_loading := [name for name in settings if name not in _OPTIONS]:
            flag = for_loading[0].replace("_", "-")
            raise click.UsageError(f"--{flag} is for loading a model, and {model} has loaded its own.")
        typed = load_config(None, **settings)
        options = {name: value for name in settings if (value := getattr(typed, name)) not in (None, "auto")}
        converse(_asker(Remote(model), options), system)
        return
    start_logging("chat")
    logging.getLogger().setLevel(logging.WARNING)  # a line for each request would break into the conversation
    from ktlite.llm.local import LLM

    with LLM(model, **settings) as llm:
        converse(llm.stream_chat, system)


def _asker(server: Remote, options: dict[str, Any]) -> Ask:
    body = {**options, "model": server.first_model()}
    if "reasoning" in body:  # templates know the switch by either name
        body["chat_template_kwargs"] = dict.fromkeys(("thinking", "enable_thinking"), body.pop("reasoning") == "on")

    def ask(messages: list[Message]) -> Generator[Piece, None, None]:
        for chunk in server.stream("/v1/chat/completions", body | {"messages": messages}):
            yield from (choice.piece for choice in chunk.choices)

    return ask
