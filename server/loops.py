"""Notices that a reply has fallen into an exact loop."""

_LEAST_ROUNDS = 4
_LEAST_TOKENS = 512  # tables and test data repeat too, but rarely for so long
_LONGEST_ROUND = 2048
_CHECK_EVERY = 128  # tokens


class LoopWatch:
    def __init__(self) -> None:
        self._tokens: list[str] = []  # a character each, so that Python's string search does the work
        self._found = False

    def push(self, token: int) -> int | None:
        """The tokens in one round of the loop, once: when it is first seen."""
        self._tokens.append(chr(token))
        if self._found or len(self._tokens) % _CHECK_EVERY or len(self._tokens) < _LEAST_TOKENS:
            return None
        period = _period("".join(self._tokens[-_LEAST_ROUNDS * _LONGEST_ROUND :]))
        self._found = period is not None
        return period


def _period(text: str) -> int | None:
    """The shortest with which the text's end repeats. Only a distance at which its last tokens recur can be one."""
    tail = text[-_CHECK_EVERY:]
    end = len(text)
    while (start := text.rfind(tail, 0, end - 1)) >= 0:
        end = start + len(tail)
        period = len(text) - end
        length = max(_LEAST_ROUNDS * period, _LEAST_TOKENS)
        if length > len(text):
            return None
        if text[-length:-period] == text[period - length :]:
            return period
    return None
