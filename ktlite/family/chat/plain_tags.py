"""Keeps a text from forging the tags that a chat format writes in ordinary tokens, such as `</tool_result>`."""

import re
from collections.abc import Collection, Iterator

from ktlite.family.chat.chat_format import Segment
from ktlite.family.chat.tokenizer import Tokenizer


class PlainTags:
    def __init__(self, tokenizer: Tokenizer, names: Collection[str]) -> None:
        self._tag = re.compile(rf"</?({'|'.join(map(re.escape, names)) or '(?!)'})\b")
        self._spelt_out = {
            name: [token for tokens in tokenizer.encode_plain(list(name)) for token in tokens] for name in names
        }

    def find(self, text: str) -> Iterator[re.Match[str]]:
        return self._tag.finditer(text)

    def shield(self, text: str) -> Iterator[Segment]:
        """A tag's name gets a token for each character: the model can copy it, but it is not the format's own."""
        position = 0
        for tag in self.find(text):
            yield text[position : tag.start(1)]
            yield self._spelt_out[tag[1]]
            position = tag.end()
        yield text[position:]
