"""V4-Flash at its full size, from a sparse checkpoint: it must start and count."""

import tempfile
import time
from pathlib import Path

import click

from ktlite.llm.remote import Remote
from ktlite.tools.bench.timing import Timer
from ktlite.tools.synthetic import write_checkpoint
from tests.end_to_end.servers import serving

FIRST_WORD = 100
NEW_TOKENS = 64


def check_start(model, flags, lengths):
    """Returns the seconds from launch to ready."""
    launched = time.monotonic()
    with serving(model, "--no-prefix-cache", *flags) as server:
        url = server.url
        seconds = time.monotonic() - launched
        print(server.log, flush=True)
        timer = Timer(Remote(url), "completions", "any", {})
        for length in lengths:
            words = [f"w{FIRST_WORD + place}" for place in range(length + NEW_TOKENS)]
            reply = timer.time(" ".join(words[:length]), NEW_TOKENS)
            if reply.text.split() != words[length:]:
                raise click.ClickException(f"After {words[length - 1]} the model went on: {reply.text}")
            print(f"Counted after {length} tokens, whose first took {reply.arrivals[0] - reply.sent:.2f} s", flush=True)
    return seconds


@click.command()
@click.option("--folder", type=Path, help="Keep the checkpoint here, on a disk. By default it is temporary.")
@click.option("--starts", type=click.IntRange(1), default=2, show_default=True, help="The first may compile.")
@click.argument("flags", nargs=-1)
def main(folder, starts, flags):
    """Serve all 43 layers of 256 experts with --gpu-memory 96. FLAGS, after --, go to `ktlite serve`."""
    with tempfile.TemporaryDirectory() as temporary:
        began = time.monotonic()
        model = write_checkpoint(folder or Path(temporary), "flash", sparse=True)
        print(f"Wrote the checkpoint in {time.monotonic() - began:.0f} s", flush=True)
        for start in range(1, starts + 1):
            seconds = check_start(model, ["--device", "cuda", "--gpu-memory", 96, *flags], lengths=[64, 4096])
            print(f"Start {start} was ready in {seconds:.0f} s", flush=True)
    print("PASSED")


if __name__ == "__main__":
    main()
