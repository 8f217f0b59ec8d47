"""Carries images through a chat format, which knows only text.

Each image goes in as a slot in its message's text, spelt with a random number that no user can guess. Wherever the
format then puts that text, the slot becomes the family's tokens for an image.
"""

import re
import secrets
from collections.abc import Iterator, Sequence
from itertools import count, pairwise

from msgspec.structs import replace

from ktlite.family.chat.chat_format import Segment
from ktlite.frontend.encoder import SegmentEncoder
from ktlite.frontend.pictures import Pictures, PlacedImage
from ktlite.server.backend import Conversation, InvalidRequest, Message


class ImageSlots:
    """For one prompt that has images."""

    def __init__(self, conversation: Conversation, pictures: Pictures, encoder: SegmentEncoder) -> None:
        self._parts = conversation.images
        self._measures = pictures.measure(self._parts)
        self._markup = pictures.markup
        self._encoder = encoder
        self._key = f"@{secrets.randbits(64)}#"

    def put_in(self, conversation: Conversation) -> Conversation:
        slots = (f"{self._key}{number}@" for number in count())
        return replace(conversation, messages=tuple(self._with_slots(each, slots) for each in conversation.messages))

    def encode(self, pieces: Sequence[Sequence[Segment]], at_once: int) -> tuple[list[list[int]], list[PlacedImage]]:
        """The tokens of each piece of the rendered prompt, and the images in the prompt's order."""
        encoded: list[list[int]] = []
        placed = []
        for piece in pieces:
            offset = sum(map(len, encoded))
            tokens: list[int] = []
            for segments, number in self._cut(piece):
                tokens += self._encoder.encode(segments, at_once)
                if number is not None:
                    measure = self._measures[number]
                    tokens += self._markup.before
                    placed.append(PlacedImage(offset + len(tokens), self._parts[number], measure))
                    tokens += [self._markup.token] * measure.span_length
                    tokens += self._markup.after
            encoded.append(tokens)
        if len(placed) != len(self._parts):
            raise InvalidRequest("The model's chat template does not show each image once.", "messages")
        return encoded, placed

    def _with_slots(self, message: Message, slots: Iterator[str]) -> Message:
        if not message.parts:
            return message
        texts = []
        for previous, part in pairwise([None, *message.parts]):
            if previous is not None:
                texts.append("\n\n" if isinstance(previous, str) and isinstance(part, str) else self._markup.gap)
            texts.append(part if isinstance(part, str) else next(slots))
        return replace(message, content="".join(texts), parts=())

    def _cut(self, segments: Sequence[Segment]) -> Iterator[tuple[list[Segment], int | None]]:
        """Each run of segments, with the number of the image that follows it."""
        slot = re.compile(f"{self._key}([0-9]+)@")
        run: list[Segment] = []
        for segment in segments:
            if not isinstance(segment, str):
                run.append(segment)
                continue
            position = 0
            for found in slot.finditer(segment):
                yield [*run, segment[position : found.start()]], int(found[1])
                run = []
                position = found.end()
            run.append(segment[position:])
        yield run, None
