"""Tries each new grammar in a process of its own, before the scheduler may see it.

llguidance is native code. A short schema, regex or grammar can overflow its stack, or take minutes or gigabytes, and
no rule on the text tells all such cases. So the trial compiles the grammar and samples from it, with less of every
resource than the scheduler will have, and a grammar that ends the process is simply refused.
"""

import contextlib
import hashlib
import json
import os
import random
import resource
import signal
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import psutil

from ktlite.family.chat.constraint import STACK_BYTES, Constraints, GrammarError
from ktlite.family.chat.tokenizer import Tokenizer
from ktlite.frontend.bounded_cache import BoundedCache
from ktlite.models import open_model
from ktlite.server.backend import BackendError

CPU_SECONDS = 4  # for one grammar
MEMORY_BYTES = 1 << 30

_SHARE = 1 / 16  # of the scheduler's stack, and of the work that it allows for one token
_STEPS = 48
_CLOSERS = ('"', "</", "<", "/")  # without a liking for these, a random reply would never leave its first string
_VERDICT_BYTES = 4 << 20


class GrammarTrial:
    """Threads may share it. The process starts with the first grammar, and ends with this object."""

    def __init__(self, checkpoint_path: Path) -> None:
        self._path = checkpoint_path
        self._verdicts: BoundedCache[bytes, str] = BoundedCache(_VERDICT_BYTES)
        self._lock = threading.Lock()
        self._process: _Process | None = None

    def error(self, grammar: str) -> str:
        """Why a grammar cannot be enforced, or nothing if it can."""
        key = hashlib.sha256(grammar.encode(errors="surrogatepass")).digest()
        verdict = self._verdicts.get(key)
        if verdict is None:
            with self._lock:
                verdict = self._ask(grammar)
            self._verdicts.add(key, verdict, len(verdict))
        return verdict

    def close(self) -> None:
        if process := self._process:
            process.stop()

    def _ask(self, grammar: str) -> str:
        if self._process is None or self._process.has_ended:
            self._process = _Process(self._path)
        verdict = self._process.ask(grammar)
        if verdict is not None:
            return verdict
        match -self._process.stop_and_wait():
            case signal.SIGPROF:
                return f"it takes over {CPU_SECONDS} s to compile and try"
            case signal.SIGSEGV | signal.SIGBUS | signal.SIGABRT:
                return "it is too deep or too large to compile"
        raise BackendError("The process that tries grammars has failed or been killed. Send the request again.")


class _Process:
    """A line of JSON goes in with each grammar, and one comes out with its error."""

    def __init__(self, checkpoint_path: Path) -> None:
        self._popen = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(checkpoint_path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # A tokenizer thread for each core would use up its memory.
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TOKENIZERS_PARALLELISM": "false"},
            start_new_session=True,  # out of the reach of Ctrl-C: it ends when its input does
        )
        self.stop = weakref.finalize(self, _stop, self._popen)

    @property
    def has_ended(self) -> bool:
        return self._popen.poll() is not None

    def ask(self, grammar: str) -> str | None:
        """None if the process ends instead."""
        assert self._popen.stdin and self._popen.stdout
        try:
            self._popen.stdin.write(json.dumps(grammar).encode() + b"\n")
            self._popen.stdin.flush()
            return json.loads(self._popen.stdout.readline())
        except (OSError, ValueError):
            return None

    def stop_and_wait(self) -> int:
        self.stop()
        return self._popen.returncode


def _stop(popen: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), popen:  # which closes the pipes, and waits
        popen.kill()


def _serve(checkpoint_path: Path) -> None:
    checkpoint = open_model(checkpoint_path)
    library = checkpoint.tokenizer()
    assert library is not None
    tokenizer = Tokenizer(library)
    liked = [*tokenizer.controls.values(), *(ids[0] for ids in tokenizer.encode_plain(_CLOSERS) if ids)]
    constraints = Constraints(checkpoint, tokenizer.size, _SHARE)
    constraints.start('start: ""', [])  # indexes the vocabulary, which no grammar should pay for
    _lower_limit(resource.RLIMIT_CORE, 0)
    _lower_limit(resource.RLIMIT_DATA, psutil.Process().memory_info().data + MEMORY_BYTES)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # its signal ends the process
        try:
            _sample(constraints, json.loads(line), tokenizer.size, liked)
            error = ""
        except GrammarError as failure:
            error = failure.cause
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(error), flush=True)


def _sample(constraints: Constraints, grammar: str, vocab_size: int, liked: list[int]) -> None:
    """The start of a random reply, which is the same each time."""
    rng = random.Random(0)
    constraint = constraints.start(grammar, [])
    bits = np.empty(-(-vocab_size // 32), np.int32)
    for _ in range(_STEPS):
        constraint.fill_mask(bits)
        allowed = np.unpackbits(bits.view(np.uint8), count=vocab_size, bitorder="little")
        tokens = np.flatnonzero(allowed)
        if not tokens.size:  # the reply is complete
            return
        closers = [token for token in liked if allowed[token]]
        constraint.accept(rng.choice(closers) if closers and rng.random() < 0.5 else int(rng.choice(tokens)))


def _lower_limit(kind: int, limit: int) -> None:
    soft, hard = resource.getrlimit(kind)
    resource.setrlimit(kind, (limit if soft == resource.RLIM_INFINITY else min(soft, limit), hard))


if __name__ == "__main__":
    threading.stack_size(int(STACK_BYTES * _SHARE))
    threading.Thread(target=_serve, args=[Path(sys.argv[1])]).start()
