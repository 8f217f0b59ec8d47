"""What the soak's clients send."""

import json
import random
from typing import NamedTuple

from tests.end_to_end.replies import APIS, CHAT, MESSAGES, RESPONSES, conversation

_WORDS = ["The", "quick", "brown", "fox", "reads", "the", "file,", "and", "then", "it", "answers.", "Grüße", "你好"]
_CHOICE = {"type": "object", "properties": {"pick": {"enum": ["left", "right", 3]}}, "required": ["pick"]}
_SCHEMA = _CHOICE | {"additionalProperties": False}
_FORMAT = {"type": "json_schema", "schema": _SCHEMA}
_EXTRAS = {
    CHAT: [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "pick", "schema": _SCHEMA}}},
        {"n": 2, "frequency_penalty": 0.5},
        {"logprobs": True, "top_logprobs": 5, "stop": ["e", "ß"]},
    ],
    MESSAGES: [{"output_config": {"format": _FORMAT}}, {"thinking": {"type": "adaptive"}}, {"stop_sequences": ["a"]}],
    RESPONSES: [{"text": {"format": _FORMAT | {"name": "pick"}}}, {"repetition_penalty": 1.3}, {"top_k": 20}],
}


class Case(NamedTuple):
    api: str
    body: dict


def catalogue(count, seed=0):
    """Greedy and seeded requests, so each has one right answer. The longer ones share prefixes of a page or two."""
    rng = random.Random(seed)
    openings = ["", "", _text(rng, 55), _text(rng, 100)]
    cases = []
    for number in range(count):
        api = APIS[number % 3]
        fields = {"stream": number % 2 == 0, "temperature": rng.choice([0, 0.8, 1]), "seed": number}
        fields |= {"return_token_ids": True, "reasoning_effort": "none"} if api == CHAT else {}
        fields |= {"reasoning": {"effort": "none"}} if api == RESPONSES else {}
        fields |= [*_EXTRAS[api], {"top_p": 0.9}, {"cache_prompt": False}][number // 3 % 5]
        text = rng.choice(openings) + _text(rng, rng.choice([1, 5, 30]))
        cases.append(Case(api, conversation(api, text, rng.choice([1, 4, 8, 16, 32]), **fields)))
    return cases


def malformed(case, rng):
    """A body that must be refused with 400."""
    whole, prompt = json.dumps(case.body).encode(), "input" if case.api == RESPONSES else "messages"
    faults = [
        {prompt: 7},
        {"temperature": -1},
        {"top_p": float("nan")},
        {"logit_bias": {"99999": 1}},
        conversation(case.api, _text(rng, 2000), 1),  # beyond the context
    ]
    broken = [whole[: rng.randrange(len(whole))], rng.randbytes(40), b"[" * 999]
    return rng.choice([*broken, *(json.dumps(case.body | fault).encode() for fault in faults)])


def _text(rng, words):
    return "".join(f"{word} " for word in rng.choices(_WORDS, k=words))
