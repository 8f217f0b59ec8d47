"""Names for prefixes."""

from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from hashlib import sha256

from gpu_attention.tokens import PAGE_TOKENS
from ktlite.messages import Span


class PrefixKeys:
    """A sequence's chain of digests: `keys[i]` stands for the salt, tokens and pictures up to the end of page i."""

    def __init__(self, salt: str = "", spans: Sequence[Span] = ()) -> None:
        # Hashed twice, so that no salt can spell out the input of another chain's link.
        self._seed = sha256(sha256(salt.encode(errors="surrogatepass")).digest()).digest()
        self._digests: list[bytes] = []
        self._pictures: dict[int, bytes] = {}  # by page, what names the spans that start in it
        for span in spans:
            page = span.start // PAGE_TOKENS
            name = array("I", (span.start, span.length)).tobytes() + span.digest
            self._pictures[page] = self._pictures.get(page, b"") + name

    def extend(self, tokens: Sequence[int]) -> None:
        """Takes all of the sequence's tokens so far, and hashes the full pages that are new."""
        start = len(self._digests) * PAGE_TOKENS
        if len(tokens) < start + PAGE_TOKENS:
            return
        fresh = array("I", tokens[start:])
        digest = self._digests[-1] if self._digests else self._seed
        for end in range(PAGE_TOKENS, len(fresh) + 1, PAGE_TOKENS):
            pictures = self._pictures.get(len(self._digests), b"")
            digest = sha256(digest + fresh[end - PAGE_TOKENS : end].tobytes() + pictures).digest()
            self._digests.append(digest)

    def shared_with(self, other: "PrefixKeys") -> int:
        """How many pages the two sequences begin with alike."""
        return bisect_left(range(min(len(self), len(other))), True, key=lambda page: self[page] != other[page])

    def __getitem__(self, page: int) -> bytes:
        return self._digests[page]

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._digests)

    def __len__(self) -> int:
        return len(self._digests)
