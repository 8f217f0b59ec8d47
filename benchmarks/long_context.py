"""Grow one conversation to a million tokens, and report prefill speed, scratch memory and decode speed on the way.

    python -m benchmarks.long_context CHECKPOINT --gpu-experts 10 --gpu-memory 9 --max-model-len 1010000

It takes the flags of `ktlite serve`. Each prompt extends the one before it, which the prefix cache supplies.
"""

import tempfile
import time
from pathlib import Path
from typing import Any

import click
import torch

from ktlite.checkpoint.locate import locate
from ktlite.cli.flags import config_flags, config_from
from ktlite.engine.assembly import open_engine
from ktlite.engine.engine import Engine
from ktlite.logs import start_logging
from ktlite.messages import Generate, Sampling


def extend(engine: Engine, length: int, new: int = 256) -> str:
    prompt = [token % engine.limits.vocab_size for token in range(length)]
    torch.cuda.reset_peak_memory_stats()
    resting, started, outputs = torch.cuda.memory_allocated(), time.perf_counter(), []
    engine.add(Generate(id=f"context-{length}", prompt=prompt, max_tokens=new, sampling=Sampling(temperature=0)))
    while engine.has_work:
        outputs += [(time.perf_counter(), output) for output in engine.step()]
    (first, opening), (last, closing) = outputs[0], outputs[-1]
    if closing.error:
        raise click.ClickException(closing.error)
    tokens, computed = [token for _, output in outputs for token in output.tokens], length - opening.cached_tokens
    return (
        f"{length} tokens: prefilled {computed} at {computed / (first - started):.0f} tok/s, "
        f"scratch {(torch.cuda.max_memory_allocated() - resting) / 2**30:.3f} GB, "
        f"reserved {torch.cuda.max_memory_reserved() / 2**30:.2f} GB, decode {(new - 1) / (last - first):.1f} tok/s, "
        f"counted: {tokens == [token % engine.limits.vocab_size for token in range(length, length + new)]}"
    )


@click.command(help=__doc__)
@click.option("--length", "lengths", type=int, multiple=True, default=[32768, 131072, 524288, 1000000])
@config_flags
def main(lengths: list[int], config: Path | None, **flags: Any) -> None:
    settings = config_from(config, flags)
    start_logging("benchmark")
    with (
        tempfile.TemporaryDirectory() as sockets,
        open_engine(settings, locate(settings.model), Path(sockets)) as engine,
    ):
        for length in lengths:
            print(extend(engine, length), flush=True)


if __name__ == "__main__":
    main()
