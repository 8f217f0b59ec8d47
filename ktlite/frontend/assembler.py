"""Turns the scheduler's outputs for one choice into the server's events."""

from collections import Counter
from collections.abc import Iterator, Sequence

from ktlite.family.chat.call_stream import CallEvent, CallStream
from ktlite.family.chat.calls import Call
from ktlite.family.chat.reply import ReplyParser
from ktlite.family.chat.scanner import Scanner
from ktlite.family.chat.tokenizer import Detokenizer
from ktlite.frontend.prompter import PreparedRequest, Prompter
from ktlite.messages import Logprob, Output
from ktlite.server.backend import (
    Candidate,
    Conversation,
    Delta,
    Echo,
    Event,
    Finish,
    FinishReason,
    Logprobs,
    Message,
    Prefilled,
    RawPrompt,
    Timing,
    TokenKind,
    Usage,
)


class Assembler:
    """Stop strings end the answer's text only: reasoning and the arguments of calls may hold them."""

    def __init__(self, prompter: Prompter, job: PreparedRequest, repairs: Counter[str]) -> None:
        self._job = job
        self._tokenizer = prompter.tokenizer
        self._replays = prompter.replays
        self._repairs = repairs
        self._detokenizer = Detokenizer(prompter.tokenizer)
        self._stops = Scanner(job.request.stop)
        self._calls = CallStream()
        self._parser = None
        if isinstance(prompt := job.request.prompt, Conversation):
            self._parser = ReplyParser(
                prompter.chat.syntax,
                prompt.tools,
                job.starts_in_reasoning,
                continued=prompt.continue_final_message,
                constrained=job.generate.grammar is not None,
                stream=self._calls if job.request.stream_calls else None,
                # A stop string in the text after the calls would take them all back.
                first_call_only=not prompt.parallel_tool_calls or bool(job.request.stop),
            )
        self._tokens: list[int] = []
        self._reasoning: list[str] = []
        self._text: list[str] = []
        self._reasoning_tokens = 0
        self._cached_tokens = 0
        self._timing = Timing()

    def prefilled(self, first: Output) -> Prefilled:
        prompt_tokens = len(self._job.generate.prompt)
        usage = Usage(prompt_tokens=prompt_tokens, completion_tokens=0, cached_tokens=first.cached_tokens)
        return Prefilled(usage=usage, timing=Timing(queue_s=first.queue_s, prefill_s=first.running_s))

    def echo(self, first: Output) -> Echo:
        prompt = self._job.request.prompt
        tokens = self._job.generate.prompt
        if isinstance(prompt, RawPrompt) and isinstance(prompt.content, str):
            text = prompt.content
        else:
            text = self._tokenizer.decode(tokens) if self._tokenizer else ""
        if not self._job.generate.prompt_logprobs:
            return Echo(text)
        scored = map(self._logprobs, tokens[1:], first.prompt_logprobs)
        return Echo(text, (Logprobs(Candidate(self._token_bytes(tokens[0]), None)), *scored))

    def events(self, output: Output) -> Iterator[Event]:
        """A `Finish` is the last, and comes before the scheduler's own ending if a stop string matches."""
        self._cached_tokens = max(self._cached_tokens, output.cached_tokens)
        prefill_s = self._timing.prefill_s if self._tokens else output.running_s
        self._timing = Timing(queue_s=output.queue_s, prefill_s=prefill_s, decode_s=output.running_s - prefill_s)
        for index, token in enumerate(output.tokens):
            is_stop = output.finish == "stop" and index == len(output.tokens) - 1
            kind = self._kind(token, is_stop)
            reasoning, text = self._read(token, is_stop)
            logprobs = self._logprobs(token, output.logprobs[index]) if output.logprobs else None
            yield Delta(token=token, kind=kind, reasoning=reasoning, text=text, logprobs=logprobs)
            yield from self._calls.take_events()
            if self._stops.found:
                yield from self.abandon()
                yield self._finish("stop", self._stops.found)
                return
        if output.finish:
            yield from self._end(cut_off=output.finish == "length")

    def abandon(self) -> list[CallEvent]:
        """What ends a call that is half sent, if the reply cannot go on."""
        self._calls.abandon()
        return self._calls.take_events()

    def _kind(self, token: int, is_stop: bool) -> TokenKind:
        if is_stop or self._detokenizer.is_silent(token):
            return "silent"
        if self._parser is None:
            return "text"
        if self._parser.is_reasoning(token):
            return "reasoning"
        return "silent" if self._parser.is_gap(self._token_bytes(token).decode(errors="replace")) else "text"

    def _read(self, token: int, is_stop: bool) -> tuple[str, str]:
        self._tokens.append(token)
        if is_stop:
            return "", ""
        if self._parser is None:
            return self._release("", self._detokenizer.push(token))
        if self._parser.is_reasoning(token):
            self._reasoning_tokens += 1
        marker = self._parser.markers.get(token)
        text = self._detokenizer.flush() + marker if marker else self._detokenizer.push(token)
        return self._release(*self._parser.push(text))

    def _release(self, reasoning: str, text: str) -> tuple[str, str]:
        if text and len(self._tokens) > self._job.generate.min_tokens:
            text = self._stops.push(text)
        self._reasoning.append(reasoning)
        self._text.append(text)
        return reasoning, text

    def _end(self, cut_off: bool) -> Iterator[Event]:
        reasoning = ""
        text = self._detokenizer.flush()
        if self._parser:
            reasoning, text = self._parser.push(text)
            held_reasoning, held_text = self._parser.finish(cut_off)
            reasoning += held_reasoning
            text += held_text
        calls_at = sum(map(len, self._text))  # where streamed calls stand in the text
        reasoning, text = self._release(reasoning, text)
        stop_string = self._stops.found
        if not stop_string:
            self._text.append(self._stops.flush())
            text += self._text[-1]
        calls = [] if stop_string else self._kept_calls()
        unsent = self._calls.settle(calls)
        yield from self._calls.take_events()
        if reasoning or text:
            yield Delta(reasoning=reasoning, text=text)
        if stop_string:
            yield self._finish("stop", stop_string)
            return
        for call in unsent:
            self._calls.deliver(call)
        self._repairs.update(repair for call in calls for repair in call.repairs)
        if not cut_off:
            self._remember(calls_at)  # before any client can send the reply back
        yield from self._calls.take_events()
        if cut_off:
            yield self._finish("length")
        else:
            yield self._finish("tool_calls" if calls else "stop")

    def _kept_calls(self) -> Sequence[Call]:
        conversation = self._job.request.prompt
        if self._parser is None or not isinstance(conversation, Conversation):
            return ()
        return self._parser.calls if conversation.parallel_tool_calls else self._parser.calls[:1]

    def _remember(self, calls_at: int) -> None:
        conversation = self._job.request.prompt
        if self._parser is None or not isinstance(conversation, Conversation) or conversation.continue_final_message:
            return
        calls = tuple(self._calls.delivered)
        if len(calls) < len(self._parser.calls):
            return
        reasoning = "".join(self._reasoning)
        reply = Message(role="assistant", content="".join(self._text), reasoning=reasoning, tool_calls=calls)
        previous = conversation.messages[-1]
        self._replays.remember(previous, reply, self._tokens[:-1], self._job.opening, conversation.tools, calls_at)

    def _finish(self, reason: FinishReason, stop_string: str | None = None) -> Finish:
        usage = Usage(
            prompt_tokens=len(self._job.generate.prompt),
            completion_tokens=len(self._tokens),
            cached_tokens=self._cached_tokens,
            reasoning_tokens=self._reasoning_tokens,
        )
        return Finish(reason=reason, usage=usage, stop_string=stop_string, timing=self._timing)

    def _logprobs(self, token: int, scores: Logprob) -> Logprobs:
        top = tuple(Candidate(self._token_bytes(other), logprob) for other, logprob in scores.top)
        return Logprobs(Candidate(self._token_bytes(token), scores.chosen), top)

    def _token_bytes(self, token: int) -> bytes:
        """Never empty, because completions key their alternatives by it."""
        return (self._tokenizer and self._tokenizer.token_bytes(token)) or f"token_id:{token}".encode()
