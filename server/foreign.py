"""Fields of vLLM, SGLang, llama.cpp, Ollama and the hosted APIs that our bodies do not declare.

Each is another name for one of ours, or would change the reply and is refused, or is ignored with a line in the log.
"""

import logging
from collections.abc import Container
from typing import Any

from ktlite.server.backend import InvalidRequest
from ktlite.server.limits import MAX_INTEGER, MAX_LOGGED_FIELDS

logger = logging.getLogger(__name__)

_WRAPPERS = ("options", "sampling_params", "custom_params", "extra_body")  # their fields count as the body's own
_OUTPUT_LIMITS = ("max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict", "num_predict")
_NO_LIMIT = (-1, -2)
_PENALTIES_OFF = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
_ALIASES = {
    **dict.fromkeys(_OUTPUT_LIMITS, "max_tokens"),
    "min_new_tokens": "min_tokens",
    "repeat_penalty": "repetition_penalty",
    "sampling_seed": "seed",
    "random_seed": "seed",
    "n_cmpl": "n",
    "budget_tokens": "thinking_budget",
    "thinking_token_budget": "thinking_budget",
    "thinking_budget_tokens": "thinking_budget",
    "max_thinking_tokens": "thinking_budget",
    "reasoning_budget": "thinking_budget",
    "reasoning_budget_tokens": "thinking_budget",
}

_OFF: tuple[Any, ...] = (False, "", [], {})  # False equals 0
# By path, with the values that change nothing. Fields that only tune one of these, like `mirostat_tau`, are ignored.
_REFUSED: dict[str, tuple[Any, ...]] = {
    # Other ways to sample.
    **dict.fromkeys(["typical_p", "typ_p", "tfs_z", "tfs", "length_penalty", "best_of", "n", "num_beams"], (1,)),
    **dict.fromkeys(["top_a", "mirostat", "mirostat_mode", "dynatemp_range", "dry_multiplier"], _OFF),
    **dict.fromkeys(["xtc_probability", "use_beam_search", "samplers", "no_repeat_ngram_size"], _OFF),
    **dict.fromkeys(["logits_processors", "custom_logit_processor", "vllm_xargs", "repetition_detection"], _OFF),
    "top_n_sigma": (-1, 0),
    "adaptive_target": (-1,),
    "min_keep": (0, 1),
    "repeat_last_n": (-1,),
    "parallel_tool_calls": (True,),
    "penalize_nl": (True,),
    # Other constraints and endings.
    **dict.fromkeys(["allowed_token_ids", "bad_words", "structural_tag", "guided_whitespace_pattern"], _OFF),
    **dict.fromkeys(["grammar_lazy", "grammar_triggers", "stop_regex", "n_indent", "reasoning_budget_message"], _OFF),
    "structured_outputs.structural_tag": _OFF,
    "structured_outputs.whitespace_pattern": _OFF,
    "structured_outputs.disable_additional_properties": _OFF,
    "t_max_predict_ms": (-1, 0),
    # Another prompt, or another model.
    **dict.fromkeys(["chat_template", "template", "raw", "system", "system_prompt", "documents", "suffix"], _OFF),
    **dict.fromkeys(["context", "images", "input_ids", "prompt_embeds", "input_embeds", "session_params"], _OFF),
    **dict.fromkeys(["add_special_tokens", "tools", "prefix", "generation_prompt"], _OFF),
    **dict.fromkeys(["truncate_prompt_tokens", "lora", "lora_path", "lora_request"], _OFF),
    **dict.fromkeys(["messages.tools", "messages.response_format", "messages.task"], _OFF),
    **dict.fromkeys(["chat_template_kwargs.documents", "chat_template_kwargs.controls"], _OFF),
    **dict.fromkeys(["chat_template_kwargs.tools", "chat_template_kwargs.continue_final_message"], _OFF),
    **dict.fromkeys(["chat_template_kwargs.model_identity", "messages.current_date"], _OFF),
    "messages.current_location": _OFF,
    "chat_template_kwargs.drop_thinking": (True,),
    "chat_template_kwargs.add_generation_prompt": (True,),
    "add_generation_prompt": (True,),
    # Another form of reply.
    **dict.fromkeys(["include_stop_str_in_output", "no_stop_trim", "echo", "reasoning.exclude"], _OFF),
    **dict.fromkeys(["logprobs", "top_logprobs", "n_probs", "post_sampling_probs", "logprob_token_ids"], _OFF),
    **dict.fromkeys(["return_tokens_as_token_ids", "return_hidden_states", "response_fields"], _OFF),
    **dict.fromkeys(["skip_special_tokens", "include_reasoning", "separate_reasoning", "parse_tool_calls"], (True,)),
    "prompt_logprobs": (),
    "reasoning_format": ("auto", "deepseek", "parsed"),
    "modalities": (["text"], []),
    # What only a hosted API can do.
    **dict.fromkeys(["mcp_servers", "compaction", "thread.previous_message_id", "enable_search"], _OFF),
    "web_search_options": (),
    "function_call": ("none", "auto"),
}
# Bookkeeping that the APIs' own clients always send, which is not worth a line in the log.
_HARMLESS = frozenset(
    {"cache_control", "metadata", "client_metadata", "user", "store", "service_tier", "prompt_cache_key"}
    | {"id", "index", "type", "status", "annotations", "display", "summary"}
)


def respell(body: dict[str, Any], declared: Container[str]) -> None:
    """Gives fields the names and values that the dialect declares. Its own spelling outranks any other."""
    for wrapper in _WRAPPERS:
        if isinstance(body.get(wrapper), dict):
            for name, value in body.pop(wrapper).items():
                _set_unless_given(body, name, value)
    for alias, name in _ALIASES.items():
        if alias in body and alias not in declared and name in declared:
            _set_unless_given(body, name, body.pop(alias))
    for name in ("max_tokens", *_OUTPUT_LIMITS):
        if body.get(name) in _NO_LIMIT:
            body[name] = MAX_INTEGER
    if body.get("logit_bias") == []:
        del body["logit_bias"]
    if all(body.get(name) in (None, off) for name, off in _PENALTIES_OFF.items()):
        body.pop("repeat_last_n", None)  # the reach of penalties that are off


def refuse_if_it_matters(path: str, value: Any) -> None:
    """`path` leads to a field that no body declares, without list indices."""
    if path in _REFUSED and value not in _REFUSED[path]:
        raise InvalidRequest(f"`{path}` is not supported here, and would change the reply: leave it out", path)


def is_worth_logging(path: str) -> bool:
    return path not in _REFUSED and path.rpartition(".")[2] not in _HARMLESS


class IgnoredFields:
    """Logs each name once, up to a limit."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def log(self, path: str) -> None:
        name = path[:80]
        if name not in self._seen and len(self._seen) < MAX_LOGGED_FIELDS and is_worth_logging(path):
            self._seen.add(name)
            logger.warning("A request has the field %a, which ktlite does not know and ignores", name)


def _set_unless_given(body: dict[str, Any], name: str, value: Any) -> None:
    if body.get(name) is None:
        body[name] = value
