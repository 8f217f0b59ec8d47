import json
import os
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ktlite.cli.flags import config_flags, config_from, given_flags
from ktlite.config import Config, load_config
from ktlite.config.values import read_tokens
from ktlite.errors import KtliteError
from ktlite.llm.remote import Remote
from ktlite.logs import start_logging
from ktlite.tools.output import OutputFile
from ktlite.waiting import echo, waiting

if TYPE_CHECKING:
    from ktlite.tools.bench.results import Run


class _Bench(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """`ktlite bench URL` is short for `ktlite bench server URL`."""
        if args and args[0] not in self.commands and any(":" in word for word in args):
            args = ["server", *args]
        return super().parse_args(ctx, args)


def _counts(text: str) -> list[int]:
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and int(word) for word in words):
        raise click.BadParameter(f"{text!r} is not a list of positive numbers, such as 1,8.")
    return list(dict.fromkeys(map(int, words)))


def _length(text: str) -> int:
    try:
        return read_tokens(text)
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a number of tokens, such as 512 or 32K.") from None


def _lengths(text: str) -> list[int]:
    if re.search(r",0\d\d", text):
        raise click.BadParameter(f"A comma parts two lengths, so write {text!r} without one for thousands.")
    return list(dict.fromkeys(map(_length, text.split(","))))


def _expert_sizes(text: str) -> list[int]:
    if not re.fullmatch(r"[1-9][0-9]{0,4}(x[1-9][0-9]{0,4}){2}", text):
        raise click.BadParameter(f"{text!r} is not a hidden size, a width and a top-k, such as 2048x512x8.")
    return list(map(int, text.split("x")))


def _fields(text: str) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except ValueError as error:
        raise click.BadParameter(f"{text!r} is not JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise click.BadParameter(f"{text!r} is not a JSON object.")
    return fields


def _text(file: str) -> str:
    try:
        text = Path(file).read_text("utf-8-sig")
    except OSError as error:
        raise click.BadParameter(f"Cannot read {file}: {error.strerror}.") from None
    except UnicodeError:
        raise click.BadParameter(f"{file} is not text in UTF-8. Save it as UTF-8.") from None
    if not text.strip():
        raise click.BadParameter(f"{file} is empty.")
    return text


@click.group("bench", cls=_Bench, subcommand_metavar="URL | COMMAND [ARGS]...")
def command() -> None:
    """Measure a server, the engine or the kernels, with nothing to download."""
    start_logging("bench")


def _server_flags(function: Callable[..., None]) -> Callable[..., None]:
    """Those of `Target`, but for the length of replies, and the folder for the results."""
    flags = (
        click.argument("url"),
        click.option("--out", type=Path, metavar="FOLDER", help="Where the results go. It names the run in plots."),
        click.option("--api", type=click.Choice(["completions", "chat"]), default="completions"),
        click.option("--model", metavar="NAME", help="By default the first that the server lists."),
        click.option("--text", type=_text, metavar="FILE", help="Take the prompts from this text."),
        click.option(
            "--extra", type=_fields, default="{}", metavar="JSON", help="More request fields. null drops one."
        ),
        click.option(
            "--gpu", type=click.IntRange(0), metavar="N", help="The card to sample, numbered as in nvidia-smi."
        ),
        click.option(
            "--timeout", type=click.IntRange(1), default=1800, metavar="S", help="The longest silence allowed."
        ),
    )
    for flag in reversed(flags):
        function = flag(function)
    return function


def _record(measure: Callable[[Path], "Run"], out: Path | None) -> None:
    folder = out or Path(time.strftime("bench-%Y%m%d-%H%M%S"))
    run = measure(folder)
    click.echo(f"\nThe results, the samples and a plot are in {folder}")
    if failed := sum(case.figures is None for case in run.cases):
        raise KtliteError(f"{failed} of {len(run.cases)} cases failed.")


@command.command(context_settings={"show_default": True})
@click.option("--prompt-tokens", type=_lengths, default="64,512,4096", metavar="N,N", help="Lengths of prompt.")
@click.option("--concurrency", type=_counts, default="1,8", metavar="N,N", help="Requests at once.")
@click.option("--new-tokens", type=_length, default="128", metavar="N", help="Length of each reply.")
@click.option("--rounds", type=click.IntRange(1), default=3, metavar="N", help="Timed requests for each stream.")
@click.option("--warmup", type=click.IntRange(0), default=1, metavar="N", help="Untimed ones before them.")
@click.option("--sustained", is_flag=True, help="Send a request whenever one ends, and not in bursts.")
@_server_flags
def server(out: Path | None, **flags: Any) -> None:
    """Time the OpenAI-compatible server at URL, over prompt lengths and concurrency.

    KTLITE_API_KEY is sent as its key.
    """
    from ktlite.tools.bench.sweep import Sweep, run_sweep

    _record(partial(run_sweep, Sweep(**flags)), out)


@command.command(context_settings={"show_default": True})
@click.option("--agents", type=_counts, default="1,4", metavar="N,N", help="Agents at once.")
@click.option("--context", type=_lengths, default="100000", metavar="N,N", help="Tokens with which each opens.")
@click.option("--turns", type=click.IntRange(1), default=3, metavar="N", help="Timed turns of each.")
@click.option("--turn-tokens", type=_length, default="3800", metavar="N", help="What a turn adds.")
@click.option("--new-tokens", type=_length, default="580", metavar="N", help="Length of each reply.")
@_server_flags
def agents(out: Path | None, **flags: Any) -> None:
    """Time coding agents' turns in long conversations, on the OpenAI-compatible server at URL.

    KTLITE_API_KEY is sent as its key.
    """
    from ktlite.tools.bench.agents import Agents, run_agents

    _record(partial(run_agents, Agents(**flags)), out)


@command.command()
@click.argument("runs", type=Path, nargs=-1, required=True)
@click.option("--out", type=Path, default="bench.svg", show_default=True, metavar="FILE")
def plot(runs: tuple[Path, ...], out: Path) -> None:
    """Draw RUNS, the folders of earlier sweeps, over each other as SVG."""
    from ktlite.tools.bench.plot import draw
    from ktlite.tools.bench.results import load
    from ktlite.tools.bench.svg import is_picture

    if out.suffix not in ("", ".svg"):
        raise click.BadParameter("The picture is SVG, so its name ends in .svg.", param_hint="--out")
    picture = draw([load(run) for run in runs])
    if str(out) == "-":
        click.echo(picture, nl=False)
    else:
        OutputFile(out, "--out", is_picture).write(picture)


@command.command()
@click.argument("url")
@click.option("--model", metavar="NAME", help="By default the first that the server lists.")
@click.option("--text", type=_text, metavar="FILE", help="Also score the first 4,096 tokens of this text.")
def perplexity(url: str, model: str | None, text: str | None) -> None:
    """Score prose and code with the server at URL, to see what quantising or a setting costs.

    KTLITE_API_KEY is sent as its key.
    """
    from ktlite.tools.bench.perplexity import measure_perplexity

    remote = Remote(url)
    with waiting("Scoring"):
        for line in measure_perplexity(remote, model or remote.first_model(), text):
            echo(line)


@command.command(context_settings={"show_default": True})
@click.option("--prompt-tokens", type=_lengths, default="64", metavar="N,N", help="Lengths of prompt.")
@click.option("--concurrency", type=_counts, default="1", metavar="N,N", help="Requests at once.")
@click.option("--new-tokens", type=_length, default="512", metavar="N", help="Length of each reply.")
@click.option("--rounds", type=click.IntRange(1), default=3, metavar="N", help="Timed rounds of each case.")
@click.option("--warmup", type=click.IntRange(0), default=1, metavar="N", help="Untimed rounds before them.")
@click.option("--plain-too", is_flag=True, help="Follow each round with one without drafts, and compare them.")
@click.option("--kernels", is_flag=True, help="Run each case once more, and list the GPU's time by kernel.")
@config_flags
def engine(config: Path | None, **flags: Any) -> None:
    """Load MODEL as `ktlite serve` would, and time it without HTTP."""
    settings = config_from(config, {name: flags.pop(name) for name in Config.__struct_fields__ if name in flags})
    # As in the scheduler's process: spinning OpenMP threads would take the cores from the pools.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    with waiting("Importing torch"):
        from ktlite.engine.compiling import compiling
        from ktlite.tools.bench.engine import EngineSweep, time_engine

    with compiling("Timing the engine"):
        for line in time_engine(settings, EngineSweep(**flags)):
            echo(line)


@command.command()
@click.argument("folder", type=Path)
@click.option("--width", default="flash", show_default=True, metavar="NAME", help="A wrong name lists them all.")
@click.option("--layers", type=int, metavar="N", help="Default: all. A layer takes 3.3 GB in flash and 12.9 GB in pro.")
@click.option("--experts", type=int, metavar="N", help="In each layer. Default: as many as the real model has.")
@click.option(
    "--pattern",
    type=click.Choice(["official", "repeating"]),
    help="Begin with the real model's hash and ratio-0 layers, or leave them out. Default: official at full depth.",
)
@click.option("--trace", type=Path, metavar="FILE", help="Replay this routing, an .npz file, and not a generated one.")
@click.option("--draft", type=click.Choice(["mtp", "dspark"]), help="Add this draft head's one or three blocks.")
@click.option("--draft-accuracy", default=0.8, show_default=True, metavar="SHARE", help="How often a draft is right.")
@click.option(
    "--guess-accuracy",
    type=float,
    metavar="SHARE",
    help="How many of its experts a router names on the input of the layer before. Default: 0.7.",
)
@click.option("--sparse", is_flag=True, help="Leave the routed experts' codes as holes, so that flash takes 17 GB.")
@click.option("--gguf", is_flag=True, help="Write GGUF files, in the types of ds4's two-bit file.")
@click.option("--expert-types", metavar="TYPE[,TYPE]", help="In GGUF: that of gate and up, and that of down.")
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N")
def checkpoint(folder: Path, **choices: Any) -> None:
    """Write a synthetic checkpoint to FOLDER. It counts: "w500 w501" goes on "w502"."""
    with waiting("Making up the weights"):
        from ktlite.tools.synthetic import write_checkpoint

        write_checkpoint(folder, **choices)


@command.command(context_settings={"show_default": True})
@click.option(
    "--tokens", type=_lengths, default="1,8,2048", metavar="N,N", help="Sizes of batch. Over 16 is a prefill."
)
@click.option("--context", type=_lengths, default="32768", metavar="N,N", help="Lengths that attention reads.")
@click.option("--only", default="", metavar="TEXT", help="Time the cases with this in their name, such as pool.")
@click.option("--format", "weight_format", default="MXFP4", metavar="NAME", help="The weights' format, such as NVFP4.")
@click.option(
    "--experts", "sizes", type=_expert_sizes, metavar="HxWxK", help="Hidden size, width and top-k, as 2048x512x8."
)
@click.option("--config", "file", type=Path, metavar="FILE", help="Lay the pools out as this TOML file says.")
@click.option("--device", metavar="TEXT", help="cpu, cuda or cuda:N.")
@click.option("--cpu-threads", metavar="N", help="As for `ktlite serve`.")
@click.option("--cpu-tier", metavar="TEXT", help="As for `ktlite serve`.")
def kernels(
    tokens: list[int],
    context: list[int],
    only: str,
    weight_format: str,
    sizes: list[int] | None,
    file: Path | None,
    **flags: str | None,
) -> None:
    """Give each kernel's GB/s beside this machine's limit."""
    config = load_config(file, **given_flags(flags))
    with waiting("Importing torch"):
        from ktlite.engine.compiling import compiling
        from ktlite.tools.bench.kernels.run import time_kernels

    with compiling("Timing the kernels"):
        for line in time_kernels(config, tokens, context, only, weight_format, sizes):
            echo(line)
