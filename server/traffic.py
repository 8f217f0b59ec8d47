"""What clients have felt of the server, lately and since its start. The dashboard shows it."""

import time
from collections import deque
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import asdict

from ktlite.server.backend import Finish

RECENT_MINUTES = 5

_BUCKET_S = 10
_PEAKS = ("longest_queue_s", "longest_first_token_s", "most_cache_usage")


class Tally(Struct, frozen=True, kw_only=True):
    """Sums over finished replies, unless a name says otherwise."""

    replies: int = 0
    refusals: int = 0
    loops: int = 0
    queue_s: float = 0.0
    longest_queue_s: float = 0.0
    first_token_s: float = 0.0  # from a request's arrival
    longest_first_token_s: float = 0.0
    prefix_hits: int = 0
    cached_tokens: int = 0
    prefilled_tokens: int = 0
    prefill_s: float = 0.0
    decoded_tokens: int = 0
    decode_s: float = 0.0
    most_cache_usage: float = 0.0

    @classmethod
    def of_reply(cls, finish: Finish, first_token_s: float) -> "Tally":
        usage = finish.usage
        timing = finish.timing
        return cls(
            replies=1,
            queue_s=timing.queue_s,
            longest_queue_s=timing.queue_s,
            first_token_s=first_token_s,
            longest_first_token_s=first_token_s,
            prefix_hits=int(usage.cached_tokens > 0),
            cached_tokens=usage.cached_tokens,
            prefilled_tokens=usage.prefilled_tokens,
            prefill_s=timing.prefill_s,
            decoded_tokens=usage.decoded_tokens,
            decode_s=timing.decode_s,
        )

    def __add__(self, other: "Tally") -> "Tally":
        pairs = {name: (own, getattr(other, name)) for name, own in asdict(self).items()}
        return Tally(**{name: max(pair) if name in _PEAKS else sum(pair) for name, pair in pairs.items()})


class Traffic:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.total = Tally()
        self._clock = clock
        self._buckets: deque[tuple[float, Tally]] = deque(maxlen=RECENT_MINUTES * 60 // _BUCKET_S + 1)  # by start

    @property
    def recent(self) -> Tally:
        since = self._clock() - RECENT_MINUTES * 60 - _BUCKET_S
        return sum((tally for start, tally in self._buckets if start > since), Tally())

    def add(self, tally: Tally) -> None:
        self.total += tally
        now = self._clock()
        if self._buckets and now < self._buckets[-1][0] + _BUCKET_S:
            start, earlier = self._buckets.pop()
            self._buckets.append((start, earlier + tally))
        else:
            self._buckets.append((now, tally))
