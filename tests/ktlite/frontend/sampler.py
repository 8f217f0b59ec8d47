"""A front end whose replies follow their grammars, as the scheduler's would."""

import random

import numpy as np

from ktlite.checkpoint import open_checkpoint
from ktlite.family.chat.constraint import Constraints
from tests.ktlite.family.chat.streams import gather
from tests.ktlite.frontend.conversations import FrontEnd


class Sampler(FrontEnd):
    def __init__(self, folder, **options):
        super().__init__(folder, **options)
        self.constraints = Constraints(open_checkpoint(folder), self.engine.vocab_size)

    def start(self, generate):
        return self.constraints.start(generate.grammar, generate.stop_tokens), generate.stop_tokens[0]

    def allowed(self, constraint):
        mask = np.zeros(-(-self.engine.vocab_size // 32), np.int32)
        constraint.fill_mask(mask)
        return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()

    def permits(self, conversation, text, **options):
        return self.follows(self.prepare(conversation, **options).generate, text)

    def follows(self, generate, text):
        constraint, stop = self.start(generate)
        for token in [*self.tokenizer.encode_raw(text), stop]:
            if token not in self.allowed(constraint):
                return False
            constraint.accept(token)
        return True

    def checked_reply(self, conversation, tokens):
        """Under a grammar a stream has the same calls, and abandons none."""
        whole = self.reply(conversation, tokens)
        streamed = self.reply(conversation, tokens, stream_calls=True)
        assert streamed.calls == whole.calls and len(gather(streamed.events)) == len(whole.calls)
        return whole

    def babble(self, conversation, seed):
        """Random tokens within the grammar, with a liking for those that close things."""
        rng, tokens = random.Random(seed), []
        constraint, stop = self.start(self.prepare(conversation).generate)
        closers = {*self.tokenizer.controls.values(), *(self.tokenizer.encode_raw(c)[0] for c in '"}]<')}
        closers |= set(self.tokenizer.encode_raw("</"))
        while True:
            allowed = self.allowed(constraint)
            liked = [token for token in allowed if token in closers]
            token = rng.choice(liked if liked and rng.random() < 0.7 else allowed)
            if token == stop:
                return self.checked_reply(conversation, tokens)
            constraint.accept(token)
            tokens.append(token)
