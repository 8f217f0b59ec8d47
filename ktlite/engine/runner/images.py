"""The embeddings of a prompt's pictures. Each is encoded when prefill reaches its tokens, so a cached one is not."""

from collections import OrderedDict
from collections.abc import Generator, Iterable
from hashlib import sha256

import torch
from msgspec.structs import replace
from torch import Tensor

from ktlite.engine.runner.decode import exhaust
from ktlite.engine.runner.prompt_rows import Waiting
from ktlite.family.vision import RECENT_EMBEDDINGS_BYTES
from ktlite.family.vision.encoder import Encoder
from ktlite.family.vision.tower import CHANNELS
from ktlite.messages import Generate, Picture, Span

_WARM_UP_CELLS = 8  # on each side


class Images:
    """The latest embeddings stay in RAM, since a span may cross chunks, and the next turn often resumes inside it."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        self._recent: OrderedDict[bytes, Tensor] = OrderedDict()  # by digest
        self._caught_up = torch.get_device_module(encoder.weights.device).Event()

    def accept(self, request: Generate) -> list[Span]:
        """Its spans, with digests that also cover who may share them and how pixels are normalised.

        Raises ValueError if one does not fit its picture or its prompt.
        """
        tower = self.encoder.tower
        end = 0
        for span in request.spans:
            picture = span.picture
            length = tower.span_length(tower.cells(picture))
            if len(picture.pixels) != picture.width * picture.height * CHANNELS or span.length != length:
                raise ValueError(f"The span at token {span.start} does not fit its picture, which takes {length}.")
            if not end <= span.start <= len(request.prompt) - length:
                raise ValueError("Spans must lie inside the prompt, in order.")
            end = span.start + length
        owner = f"salt {request.cache_salt}" if request.use_cache else f"request {request.id}"
        scope = sha256(tower.levels.numpy().tobytes() + owner.encode(errors="surrogatepass")).digest()
        return [replace(span, digest=sha256(scope + span.digest).digest()) for span in request.spans]

    def embeddings(self, spans: Iterable[Span]) -> Generator[Waiting, None, dict[bytes, Tensor]]:
        """By digest, in RAM. Pauses after each piece of encoding."""
        found = {}
        for span in spans:
            embeddings = self._recent.get(span.digest)
            if embeddings is None:
                embeddings = yield from self._encode(span.picture)
            found[span.digest] = embeddings
            self._keep(span.digest, embeddings)
        return found

    def warm_up(self) -> None:
        """On a GPU, so that the first picture does not wait for torch's kernels to load."""
        shape = self.encoder.tower.shape
        side = _WARM_UP_CELLS * shape.cell * shape.patch
        exhaust(self._encode(Picture(width=side, height=side, pixels=memoryview(bytes(side * side * CHANNELS)))))

    def _encode(self, picture: Picture) -> Generator[Waiting, None, Tensor]:
        pieces = self.encoder.encode(picture)
        while True:
            try:
                next(pieces)
            except StopIteration as end:
                return end.value
            # Otherwise all blocks would be queued at once, and decode would wait behind them.
            self._caught_up.record()
            self._caught_up.synchronize()
            yield Waiting()

    def _keep(self, digest: bytes, embeddings: Tensor) -> None:
        recent = self._recent
        recent[digest] = embeddings
        recent.move_to_end(digest)
        while len(recent) > 1 and sum(each.nbytes for each in recent.values()) > RECENT_EMBEDDINGS_BYTES:
            recent.popitem(last=False)
