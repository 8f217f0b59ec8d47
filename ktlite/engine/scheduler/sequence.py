"""A request's progress."""

import time
from dataclasses import dataclass, field

from gpu_attention.tokens import PADDING_LANE, PAGE_TOKENS
from ktlite.engine.cache import PrefixKeys
from ktlite.family.batch import SnapshotOrder
from ktlite.messages import Generate


@dataclass(eq=False)
class Sequence:
    request: Generate
    tokens: list[int]  # the prompt, and the reply so far
    keys: PrefixKeys
    marks: set[int]  # lengths that other prompts share
    cached_tokens: int | None = None  # of the prompt, at its first admission
    arrived_at: float = field(default_factory=time.monotonic)
    admitted_at: float = 0.0  # for the first time

    # While it is admitted:
    lane: int = PADDING_LANE
    fork: int = 0  # where it parts from an earlier prompt, as later ones may too
    exact_from: int = 0  # before it, the chunks so far have skipped work that a snapshot would need
    pages: list[int] = field(default_factory=list)
    computed: int = 0  # positions whose state is known to be good
    queued: int = 0  # further positions, in decode steps that the host has not read
    decoding: bool = False
    reply_snapshot: SnapshotOrder | None = None  # at the reply's last page boundary, unpublished until it ends

    @classmethod
    def of(cls, request: Generate) -> "Sequence":
        keys = PrefixKeys(request.cache_salt, request.spans)
        if request.use_cache:
            keys.extend(request.prompt)
        return cls(request, list(request.prompt), keys, set(request.cache_marks))

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def needs_every_logit(self) -> bool:
        return self.request.prompt_logprobs and not self.generated

    @property
    def reusable_pages(self) -> int:
        """How many pages the cache may supply. The last token is always computed, for its logits."""
        return 0 if self.needs_every_logit or not self.request.use_cache else (len(self.tokens) - 1) // PAGE_TOKENS
