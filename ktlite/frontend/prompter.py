"""Turns a request into the scheduler's `Generate`. Everything here may run on a worker thread."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ktlite.checkpoint import Checkpoint
from ktlite.errors import CheckpointError
from ktlite.family.chat.chat_format import ChatFormat, Rendered, Segment
from ktlite.family.chat.tokenizer import Tokenizer
from ktlite.family.chat.windows import WINDOW
from ktlite.frontend.defaults import Defaults
from ktlite.frontend.encoder import SegmentEncoder, refuse_huge
from ktlite.frontend.grammar import ReplyGrammar, callable_tools, needs_grammar
from ktlite.frontend.grammar_trial import GrammarTrial
from ktlite.frontend.image_slots import ImageSlots
from ktlite.frontend.pictures import Pictures, PlacedImage
from ktlite.frontend.replay import Replays
from ktlite.messages import Generate, Ready, ReasoningBudget
from ktlite.models import family_module
from ktlite.server.backend import (
    ContextOverflow,
    Conversation,
    GenerationRequest,
    InvalidRequest,
    Message,
    Prompt,
    RawPrompt,
)

logger = logging.getLogger(__name__)

# In characters. A reply waits for its prompt's tokens, so they get the memory that only counting them does without.
_PROMPT_AT_ONCE = 1 << 20

_NO_ENCODER = "no vision encoder is loaded"


@dataclass(frozen=True)
class PreparedRequest:
    """A valid request. Each of its choices sends `generate` with an id and a seed of its own."""

    request: GenerationRequest  # without the tools that the model may not call
    generate: Generate
    starts_in_reasoning: bool = False
    opening: Sequence[Segment] = ()  # see `Rendered`
    images: Sequence[PlacedImage] = ()  # `generate` gets its spans from them when it is sent


class Prompter:
    def __init__(self, checkpoint: Checkpoint) -> None:
        family = family_module(checkpoint.config, "chat")
        self._trial = GrammarTrial(checkpoint.path)
        self.replays = Replays()
        library = checkpoint.tokenizer()
        self.tokenizer = Tokenizer(library) if library else None
        controls = self.tokenizer.controls if self.tokenizer else {}
        self._defaults = Defaults.read(checkpoint, family.RECOMMENDED, controls)
        self._defaults_without_thinking = self._defaults.without_thinking(checkpoint, family.RECOMMENDED)
        self._chat: ChatFormat | None = None
        self._no_chat = "it has no tokenizer"
        if self.tokenizer:
            self._encoder = SegmentEncoder(self.tokenizer)
            try:
                self._chat = family.chat_format(checkpoint, self.tokenizer)
            except CheckpointError as error:
                self._no_chat = str(error)
        if self._chat is None:
            logger.warning("This model serves /v1/completions only, because %s", self._no_chat)
        self.pictures: Pictures | None = None
        self._no_images = _NO_ENCODER
        self._has_logged_notes = False
        if self.tokenizer and hasattr(family, "image_format"):
            try:
                self.pictures = Pictures(family.image_format(checkpoint, self.tokenizer))
            except CheckpointError as error:
                self._no_images = str(error)

    @property
    def chat(self) -> ChatFormat:
        if self._chat is None:
            raise InvalidRequest(f"This model cannot chat, because {self._no_chat}. Use /v1/completions.", "messages")
        return self._chat

    def close(self) -> None:
        self._trial.close()

    def tokenize(self, prompt: Prompt, can_see: bool = False) -> list[int]:
        if isinstance(prompt, RawPrompt):
            return self._encode_raw(prompt, WINDOW)
        slots = self._image_slots(prompt, can_see)
        rendered = self._render(_as_shown(prompt), slots)
        whole = [*rendered.head, (), *rendered.turns]  # () keeps their texts apart
        (tokens,), _ = self._encode([whole], slots, WINDOW)
        return tokens

    def detokenize(self, tokens: list[int], vocab_size: int) -> str:
        _check_ids(tokens, vocab_size, "tokens")
        return self._tokenizer_for("tokens").decode(tokens)

    def prepare(self, request: GenerationRequest, engine: Ready) -> PreparedRequest:
        _check_ids(request.sampling.logit_bias, engine.vocab_size, "logit_bias")
        _check_ids(request.stop_token_ids, engine.vocab_size, "stop_token_ids")
        if request.stop:
            self._tokenizer_for("stop")
        if isinstance(request.prompt, Conversation):
            return self._prepare_chat(request, _as_shown(request.prompt), engine)
        if isinstance(request.prompt.content, str):
            refuse_huge(self._tokenizer_for("prompt"), [request.prompt.content], engine.max_model_len)
        generate = self._generate(request, self._encode_raw(request.prompt, _PROMPT_AT_ONCE), [], engine)
        generate.grammar = self._grammar(request, None, None)
        return PreparedRequest(request, generate)

    def _prepare_chat(self, request: GenerationRequest, conversation: Conversation, engine: Ready) -> PreparedRequest:
        slots = self._image_slots(conversation, engine.can_see)
        rendered = self._render(conversation, slots)
        refuse_huge(self._tokenizer_for("messages"), [*rendered.head, *rendered.turns], engine.max_model_len)
        cut = rendered.kept_turns or 0
        pieces = [rendered.head, rendered.turns[:cut], rendered.turns[cut:]]
        (head, kept, rest), images = self._encode(pieces, slots, _PROMPT_AT_ONCE)
        generate = self._generate(request, [*head, *kept, *rest], [self.chat.end_of_turn], engine)
        if rendered.kept_turns is not None:
            generate.cache_turn = len(head) + len(kept)
        generate.cache_marks = [len(head)] if 0 < len(head) < len(generate.prompt) else []
        generate.grammar = self._grammar(replace(request, prompt=conversation), self.chat, rendered)
        end_of_reasoning = self.chat.syntax.end_of_reasoning
        if conversation.reasoning_budget is not None and rendered.ends_in_reasoning and end_of_reasoning is not None:
            generate.reasoning_budget = ReasoningBudget(conversation.reasoning_budget, end_of_reasoning)
        conversation = replace(conversation, tools=callable_tools(conversation))
        request = replace(request, prompt=conversation)
        return PreparedRequest(request, generate, rendered.ends_in_reasoning, rendered.opening, images)

    def _image_slots(self, conversation: Conversation, can_see: bool) -> ImageSlots | None:
        """None unless the model is to see images. A message's text already has a note for each."""
        if self._chat is None or not conversation.images:
            return None
        if can_see and self.pictures:
            return ImageSlots(conversation, self.pictures, self._encoder)
        if not self._has_logged_notes:
            self._has_logged_notes = True
            reason = self._no_images if can_see else _NO_ENCODER
            logger.warning("This model is shown a note in place of each image, because %s", reason)
        return None

    def _encode(
        self, pieces: list[list[Segment]], slots: ImageSlots | None, at_once: int
    ) -> tuple[list[list[int]], list[PlacedImage]]:
        if slots:
            return slots.encode(pieces, at_once)
        return [self._encoder.encode(piece, at_once) for piece in pieces], []

    def _grammar(self, request: GenerationRequest, chat: ChatFormat | None, rendered: Rendered | None) -> str | None:
        if not needs_grammar(request):
            return None
        tokenizer = self._tokenizer_for(request.pattern.param if request.pattern else "response_format")
        continues = isinstance(request.prompt, Conversation) and request.prompt.continue_final_message
        # A grammar covers the reply from its first token, and decides where it ends.
        conflicts = {
            "ignore_eos": request.ignore_eos,
            "min_tokens": request.min_tokens > 0,
            "stop_token_ids": not set(request.stop_token_ids) <= {*tokenizer.special, *self._defaults.stop_tokens},
            "continue_final_message": continues,
        }
        for param, conflicting in conflicts.items():
            if conflicting:
                raise InvalidRequest(f"{param} cannot go with a constrained answer or constrained calls.", param)
        return ReplyGrammar(self._trial, request, chat, rendered).write()

    def _generate(self, request: GenerationRequest, prompt: list[int], stops: list[int], engine: Ready) -> Generate:
        if not prompt:
            raise InvalidRequest("The prompt is empty: it needs at least one token.", "prompt")
        room = engine.max_model_len - len(prompt)
        if room < (0 if request.max_tokens == 0 else 1):
            raise ContextOverflow(len(prompt), engine.max_model_len)
        given_as_ids = isinstance(request.prompt, RawPrompt) and isinstance(request.prompt.content, list)
        if given_as_ids or self._tokenizer_for("prompt").size > engine.vocab_size:
            _check_ids(prompt, engine.vocab_size, "prompt")
        max_tokens = room if request.max_tokens is None else min(request.max_tokens, room)
        stop_tokens = {token for token in self._defaults.stop_tokens + stops if 0 <= token < engine.vocab_size}
        if request.ignore_eos:
            stop_tokens.clear()
        without_thinking = isinstance(request.prompt, Conversation) and request.prompt.thinking is False
        defaults = self._defaults_without_thinking if without_thinking else self._defaults
        return Generate(
            id="",
            prompt=prompt,
            max_tokens=max_tokens,
            min_tokens=min(request.min_tokens, max_tokens),
            stop_tokens=sorted(stop_tokens.union(request.stop_token_ids)),
            sampling=defaults.fill(request.sampling),
            logprobs=request.logprobs,
            prompt_logprobs=request.echo and request.logprobs is not None,
            use_cache=request.cache_prompt,
            cache_salt=request.cache_salt.encode(errors="backslashreplace").decode(),
        )

    def _render(self, conversation: Conversation, slots: ImageSlots | None) -> Rendered:
        if conversation.continue_final_message:
            return self._render_continued(conversation, slots)
        try:
            sampled = self.replays.find(conversation.messages)
            return self.chat.render(slots.put_in(conversation) if slots else conversation, sampled)
        except RecursionError:
            raise InvalidRequest("The arguments of a tool call are nested too deeply.", "messages") from None

    def _render_continued(self, conversation: Conversation, slots: ImageSlots | None) -> Rendered:
        """The last message is put where a new reply would begin, so that it ends exactly where the client ended it."""
        *earlier, last = conversation.messages
        messages = tuple(earlier) or (Message(role="system"),)
        opened = self._render(replace(conversation, messages=messages, continue_final_message=False), slots)
        reasoning = self.chat.syntax.reasoning
        turns = list(opened.turns)
        if reasoning and (opened.ends_in_reasoning or opened.may_reason):
            if opened.may_reason and (last.reasoning or conversation.continue_reasoning):
                turns += [reasoning.start, reasoning.marks.padding]
            turns.append(last.reasoning or "")
            if not conversation.continue_reasoning:
                turns += [reasoning.marks.padding, reasoning.end, reasoning.marks.gap, last.content]
        elif conversation.continue_reasoning:
            raise InvalidRequest("The message to continue ends in reasoning, but thinking is off.", "messages")
        else:
            turns.append(last.content)
        in_reasoning = conversation.continue_reasoning
        return Rendered(opened.head, turns, ends_in_reasoning=in_reasoning, kept_turns=opened.kept_turns)

    def _encode_raw(self, prompt: RawPrompt, at_once: int) -> list[int]:
        if isinstance(prompt.content, str):
            return self._tokenizer_for("prompt").encode_raw(prompt.content, prompt.add_special_tokens, at_once)
        return prompt.content

    def _tokenizer_for(self, param: str) -> Tokenizer:
        if self.tokenizer is None:
            raise InvalidRequest(f"This model has no tokenizer, so it takes token ids and no text in {param}.", param)
        return self.tokenizer


def _as_shown(conversation: Conversation) -> Conversation:
    return replace(conversation, tools=()) if conversation.tool_choice == "none" else conversation


def _check_ids(ids: Collection[int], vocab_size: int, param: str) -> None:
    for token in (min(ids), max(ids)) if ids else ():
        if not 0 <= token < vocab_size:
            raise InvalidRequest(f"Token id {token} in {param} is outside the vocabulary of {vocab_size}.", param)
