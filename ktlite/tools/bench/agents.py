"""`ktlite bench agents URL`: coding agents, which each add turns to a long conversation of their own."""

import itertools
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

from msgspec.structs import replace

from ktlite.tools.bench.clients import run_clients
from ktlite.tools.bench.prompts import Turns, library_source
from ktlite.tools.bench.results import Figures, Run, summarize
from ktlite.tools.bench.session import Session, Target, length_caveats, reply_caveats
from ktlite.tools.bench.timing import Timed

_PIECE_CHARACTERS = 40  # about ten tokens, which are seldom repeated by chance
_MOST_COPIED = 0.25


class Agents(Target, frozen=True, kw_only=True):
    context: list[int]
    agents: list[int]
    turns: int
    turn_tokens: int


class _Agent:
    def __init__(self, session: Session, turns: Turns) -> None:
        self._session = session
        self._reply_tokens = turns.reply
        self._opening, *self._additions = session.prompts.script(turns)
        self.history: list[str] = []  # what it said and what it got, in turn

    def open(self) -> Timed:
        return self._say(self._opening, 1)

    def take_turns(self) -> list[Timed]:
        replies = []
        for addition in self._additions:
            replies.append(self._say(addition, self._reply_tokens))
            self._session.prompts.check(addition, replies[-1].text)
        return replies

    def _say(self, text: str, new_tokens: int) -> Timed:
        reply = self._session.timer.time_turn([*self.history, text], new_tokens)
        self.history += [text, self._session.prompts.quote(reply.text)]
        return reply


def run_agents(flags: Agents, folder: Path) -> Run:
    session = Session(flags, folder, library_source)
    cases = itertools.product(flags.context, flags.agents)
    return session.run("agents", flags.turns, flags.turn_tokens, cases, partial(_measure, flags, session))


def _measure(flags: Agents, session: Session, context: int, count: int) -> tuple[Figures, list[str]]:
    turns = Turns(context, flags.turns, flags.turn_tokens, flags.new_tokens)
    agents = [_Agent(session, turns) for _ in range(count)]
    openings = [agent.open() for agent in agents]
    with session.monitor.metering() as card:
        replies = list(itertools.chain(*run_clients(_Agent.take_turns, agents, count)))

    notes = reply_caveats(replies, flags.new_tokens) + length_caveats(openings, context)
    if lost := sum(reply.cached_tokens is not None and reply.cached_tokens < context / 2 for reply in replies):
        notes.append(f"{lost} of {len(replies)} turns did not find their context in the server's cache.")
    if (copied := fmean(copied_share(agent.history) for agent in agents)) > _MOST_COPIED:
        notes.append(f"{copied:.0%} of the replies' text is in their prompts, which flatters drafts by look-up.")
    figures = summarize([[reply] for reply in replies], card)
    opening_s = fmean(opening.arrivals[0] - opening.sent for opening in openings)
    # Most of a turn's prompt is cached, and not every server says how much.
    return replace(figures, opening_s=opening_s, prefill_tok_s=None), notes


def copied_share(history: Sequence[str]) -> float:
    """Of the replies' text, how much is found earlier in the conversation."""
    found = []
    for place in range(1, len(history), 2):
        prompt = "".join(history[:place])
        reply = history[place]
        starts = range(0, len(reply) - _PIECE_CHARACTERS + 1, _PIECE_CHARACTERS)
        found += [reply[start : start + _PIECE_CHARACTERS] in prompt for start in starts]
    return fmean(found) if found else 0
