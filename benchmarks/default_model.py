"""The default model without a GPU, through HTTP, beside transformers on the same cores.

    python -m benchmarks.default_model [speed] [lookup] [perplexity] [--text FILE] [--serve "FLAGS OF SERVE"]

speed: greedy tokens per second after the first token, and the time to the first token of a long prompt.
lookup: a copy-and-edit prompt with speculation off and on.
perplexity: with and without quantising, on the prose of Python's reference manual, on its library's code, and on FILE.

The engines run one after the other. Each time is the median of its runs, and no run finds its prompt cached.
"""

import argparse
import difflib
import inspect
import json.decoder
import math
import operator
import shlex
import statistics
import textwrap
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import openai
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.generation import BaseStreamer

from ktlite.config.settings import DEFAULT_MODEL
from tests.end_to_end.servers import serving

RUNS, NEW_TOKENS, LONG_PROMPT, WINDOW = 3, 96, 1000, 512
STORY = "Tell a long story about a lighthouse keeper."
EDIT = "Repeat this code exactly, but rename the variable `margin` to `common`.\n\n```python\n{}```"
TOPICS = ("objects", "execmodel", "exceptions", "naming", "sequence-types", "typesmapping", "formatstrings", "import")
MODULES = (argparse, difflib, json.decoder, inspect)


class Timing(NamedTuple):
    first_token_s: float
    tokens_per_s: float


class Stamps(BaseStreamer):
    def __init__(self) -> None:
        self.times: list[float] = []  # of the prompt, and then of each token

    def put(self, value: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def time_transformers(model: Any, prompt: list[int], new: int) -> Timing:
    stamps = Stamps()
    model.generate(torch.tensor([prompt]), do_sample=False, min_new_tokens=new, max_new_tokens=new, streamer=stamps)
    started, first, *later = stamps.times
    return Timing(first - started, len(later) / (later[-1] - first))


def time_ktlite(complete: Callable[..., Any], prompt: list[int], new: int, least: int | None = None) -> Timing:
    started, times = time.perf_counter(), []
    options = {"stream_options": {"include_usage": True}, "extra_body": {"min_tokens": new if least is None else least}}
    for chunk in complete(prompt=prompt, max_tokens=new, stream=True, **options):
        times.append(time.perf_counter())
        usage = chunk.usage
    return Timing(times[0] - started, (usage.completion_tokens - 1) / (times[-1] - times[0]))


def score_transformers(model: Any, prompt: list[int]) -> list[float]:
    ids = torch.tensor(prompt)
    return model(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])[:, 0].tolist()


def score_ktlite(complete: Callable[..., Any], prompt: list[int]) -> list[float]:
    reply = complete(prompt=prompt, max_tokens=1, echo=True, logprobs=0).choices[0]
    return reply.logprobs.token_logprobs[1 : len(prompt)]


def median(run: Callable[..., Timing], *arguments: Any) -> Timing:
    return Timing(*map(statistics.median, zip(*(run(*arguments) for _ in range(RUNS)), strict=True)))


class Benchmark:
    def __init__(self, flags: list[str], text: Path | None) -> None:
        self._flags, self._text, self._tokenizer = flags, text, AutoTokenizer.from_pretrained(DEFAULT_MODEL)

    def speed(self) -> None:
        with self._ktlite("off") as complete:
            ours = self._report_speed("ktlite", partial(time_ktlite, complete))
        theirs = [
            self._report_speed(f"transformers, {dtype}", partial(time_transformers, self._transformers(dtype)))
            for dtype in ("bfloat16", "float32")
        ]
        print(f"ktlite decodes {ours / max(theirs):.2f} times as fast as the better of them (target: 2)")

    def lookup(self) -> None:
        edit, speeds = self._chat(EDIT.format(inspect.getsource(textwrap.dedent))), []
        for drafts in ("off", "lookup"):
            with self._ktlite(drafts) as complete:
                speeds.append(median(time_ktlite, complete, edit, 3 * NEW_TOKENS, 0).tokens_per_s)
                story = median(time_ktlite, complete, self._chat(STORY), NEW_TOKENS).tokens_per_s
            print(f"--speculate {drafts}: {speeds[-1]:.1f} tok/s to copy and edit, {story:.1f} for a story", flush=True)
        print(f"lookup copies and edits {speeds[1] / speeds[0]:.2f} times as fast (target: 1.3)")

    def perplexity(self) -> None:
        texts = {
            "prose": [self._prose(topic)[:WINDOW] for topic in TOPICS],
            "code": [self._tokenizer.encode(inspect.getsource(module)[3000:9000])[:WINDOW] for module in MODULES],
        }
        if self._text:
            ids = self._tokenizer.encode(self._text.read_text())[: len(TOPICS) * WINDOW]
            texts[self._text.name] = [ids[first : first + WINDOW] for first in range(0, len(ids) - 1, WINDOW)]
        with self._ktlite("off") as complete:
            ours = {
                name: [each for ids in text for each in score_ktlite(complete, ids)] for name, text in texts.items()
            }
        model = self._transformers("float32")
        for name, text in texts.items():
            theirs = [each for ids in text for each in score_transformers(model, ids)]
            quantised, exact = (math.exp(-statistics.fmean(scores)) for scores in (ours[name], theirs))
            error = statistics.stdev(map(operator.sub, ours[name], theirs)) / math.sqrt(len(theirs))
            print(
                f"perplexity of {len(theirs)} tokens of {name}: ktlite {quantised:.3f}, transformers {exact:.3f}, "
                f"{quantised / exact - 1:+.1%} ± {error:.1%} (target: under 5%)",
                flush=True,
            )

    def _report_speed(self, name: str, run: Callable[[list[int], int], Timing]) -> float:
        long_prompt = [token for topic in TOPICS for token in self._prose(topic)][:LONG_PROMPT]
        short, long = median(run, self._chat(STORY), NEW_TOKENS), median(run, long_prompt, NEW_TOKENS // 4)
        print(
            f"{name}: {short.tokens_per_s:.1f} tok/s; after {LONG_PROMPT} tokens of prompt, "
            f"{long.first_token_s:.1f} s to the first and then {long.tokens_per_s:.1f} tok/s",
            flush=True,
        )
        return short.tokens_per_s

    @contextmanager
    def _ktlite(self, drafts: str) -> Iterator[Callable[..., Any]]:
        with serving("--device", "cpu", "--no-prefix-cache", "--speculate", drafts, *self._flags) as server:
            sdk = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
            yield partial(sdk.completions.create, model=DEFAULT_MODEL, temperature=0)

    def _transformers(self, dtype: str) -> Any:
        return AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=dtype)

    def _chat(self, question: str) -> list[int]:
        messages = [{"role": "user", "content": question}]
        return self._tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    def _prose(self, topic: str) -> list[int]:
        """Each paragraph on one line, as most text is."""
        return self._tokenizer.encode("\n\n".join(" ".join(part.split()) for part in topics[topic].split("\n\n")[1:]))


def main() -> None:
    parts = ("speed", "lookup", "perplexity")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help="by default all")
    parser.add_argument("--serve", type=shlex.split, default=[], metavar="FLAGS")
    parser.add_argument("--text", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"choose from {', '.join(parts)}, not {', '.join(unknown)}")
    benchmark = Benchmark(arguments.serve, arguments.text)
    with torch.no_grad():
        for part in arguments.parts or parts:
            getattr(benchmark, part)()


if __name__ == "__main__":
    main()
