"""`ktlite bench URL`: every prompt length at every concurrency, in bursts or sustained."""

import itertools
from functools import partial
from pathlib import Path

from ktlite.tools.bench.clients import run_clients
from ktlite.tools.bench.prompts import language_reference
from ktlite.tools.bench.results import Figures, Run, Workload, summarize
from ktlite.tools.bench.session import Session, Target, length_caveats, reply_caveats
from ktlite.tools.bench.timing import Timed


class Sweep(Target, frozen=True, kw_only=True):
    prompt_tokens: list[int]
    concurrency: list[int]
    rounds: int
    warmup: int
    sustained: bool


def run_sweep(sweep: Sweep, folder: Path) -> Run:
    session = Session(sweep, folder, language_reference)
    cases = itertools.product(sweep.prompt_tokens, sweep.concurrency)
    workload: Workload = "sustained" if sweep.sustained else "bursts"
    return session.run(workload, sweep.rounds, None, cases, partial(_measure, sweep, session))


def _measure(sweep: Sweep, session: Session, length: int, streams: int) -> tuple[Figures, list[str]]:
    def ask(prompt: str) -> Timed:
        reply = session.timer.time(prompt, sweep.new_tokens)
        session.prompts.check(prompt, reply.text)
        return reply

    # All are made first, since fitting them asks the server.
    batches = [
        [session.prompts.make(length, sweep.new_tokens) for _ in range(streams)]
        for _ in range(sweep.warmup + sweep.rounds)
    ]
    for batch in batches[: sweep.warmup]:
        run_clients(ask, batch, streams)
    timed = batches[sweep.warmup :]
    with session.monitor.metering() as card:
        if sweep.sustained:
            bursts = [[reply] for reply in run_clients(ask, list(itertools.chain(*timed)), streams)]
        else:
            bursts = [run_clients(ask, batch, streams) for batch in timed]
    replies = list(itertools.chain(*bursts))
    notes = reply_caveats(replies, sweep.new_tokens) + length_caveats(replies, length)
    cached = sum(reply.cached_tokens or 0 for reply in replies)
    if cached > 0.05 * sum(reply.prompt_tokens or 0 for reply in replies):
        notes.append(f"{cached} prompt tokens came from the server's cache.")
    return summarize(bursts, card), notes
