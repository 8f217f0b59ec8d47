"""The families that chat through their own templates: small checkpoints, and replies as their models write them.

The templates here are our own. They have other words than the real ones, but the same turns, switches and refusals.
"""

import json
from dataclasses import dataclass, replace

from tests.ktlite.family.chat.checkpoints import small_tokenizer, write_files

MARK = "]<]minimax[>["

_LAST_USER = """
{%- set seen = namespace(user=-1) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set seen.user = loop.index0 %}{% endif %}{% endfor %}"""

QWEN_TEMPLATE = (
    _LAST_USER
    + """
{%- if seen.user < 0 %}{{ raise_exception('Nobody asks') }}{% endif %}
{%- if reasoning_effort | default('low') not in ('low', 'medium', 'xhigh') %}{{ raise_exception('Effort') }}{% endif %}
{%- set system = messages[0].content | trim if messages[0].role == 'system' else '' %}
{{- '<|im_start|>system\\nEffort ' + reasoning_effort | default('xhigh') + '. Use <tool_call> after </think>.\\n' }}
{%- if tools %}{{ '<tools>' + tools | map('tojson') | join('\\n') + '</tools>' }}{% endif %}
{{- system + '<|im_end|>\\n' }}
{%- for m in messages %}
  {%- if m.role == 'user' %}{{ '<|im_start|>user\\n' + m.content | trim + '<|im_end|>\\n' }}
  {%- elif m.role == 'tool' %}
    {{- '<|im_start|>user' if loop.previtem.role != 'tool' }}
    {{- '\\n<tool_response>\\n' + m.content | trim + '\\n</tool_response>' }}
    {{- '<|im_end|>\\n' if loop.last or loop.nextitem.role != 'tool' }}
  {%- elif m.role == 'assistant' %}
    {{- '<|im_start|>assistant\\n' }}
    {%- if preserve_thinking or loop.index0 > seen.user %}
      {{- '<think>\\n' + m.reasoning_content | trim + '\\n</think>\\n\\n' }}
    {%- endif %}
    {{- m.content | trim }}
    {%- for call in m.tool_calls %}
      {{- '\\n' if not loop.first else '\\n\\n' if m.content | trim }}
      {{- '<tool_call>\\n<function=' + call.function.name + '>\\n' }}
      {%- for name, value in call.function.arguments | items %}
        {{- '<parameter=' + name + '>\\n' + (value if value is string else value | tojson) + '\\n</parameter>\\n' }}
      {%- endfor %}
      {{- '</function>\\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\\n' }}
  {%- elif not loop.first %}{{ raise_exception('Too late for a system message') }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\\n<think>\\n' + ('\\n</think>\\n\\n' if enable_thinking is false else '') }}
{%- endif %}"""
)

# It takes the macros `rules`, `reply` and `opening`, and drops later system messages.
_MINIMAX_TURNS = """
{{- ']~!b[]~b]system\\n' + rules() + (messages[0].content if messages[0].role == 'system' else 'Help.') }}
{%- for tool in tools or [] %}{{ '\\n<tool>' + tool.function | tojson + '</tool>' }}{% endfor %}
{{- '[e~[\\n' }}
{%- for m in messages %}
  {%- if m.role == 'user' %}{{ ']~b]user\\n' + m.content + '[e~[\\n' }}
  {%- elif m.role == 'assistant' %}
    {%- set seen.calls = m.tool_calls %}
    {{- ']~b]ai\\n' + reply(m, loop.index0 > seen.user) + '[e~[\\n' }}
  {%- elif m.role == 'tool' %}
    {%- if not seen.calls %}{{ raise_exception('A result without a call') }}{% endif %}
    {{- ']~b]tool' if loop.previtem.role != 'tool' }}
    {{- '\\n<response>' + m.content + '</response>' }}
    {{- '[e~[\\n' if loop.last or loop.nextitem.role != 'tool' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ ']~b]ai\\n' + opening() }}{% endif %}"""

M2_TEMPLATE = (
    _LAST_USER
    + """
{%- macro rules() %}{% endmacro %}
{%- macro opening() %}{{ '<think>\\n' }}{% endmacro %}
{%- macro reply(m, is_recent) %}
  {{- '<think>\\n' + m.reasoning_content + '\\n</think>\\n\\n' if is_recent and m.reasoning_content }}{{ m.content }}
  {%- for call in m.tool_calls %}
    {{- '\\n<minimax:tool_call>\\n' if loop.first }}{{ '<invoke name="' + call.function.name + '">\\n' }}
    {%- for name, value in call.function.arguments | items %}
      {{- '<parameter name="' + name + '">' + (value if value is string else value | tojson) + '</parameter>\\n' }}
    {%- endfor %}
    {{- '</invoke>\\n' }}{{ '</minimax:tool_call>' if loop.last }}
  {%- endfor %}
{%- endmacro %}"""
    + _MINIMAX_TURNS
)

M3_TEMPLATE = (
    _LAST_USER
    + """
{%- set mode = thinking_mode | default('adaptive') %}
{%- macro rules() %}Write <mm:think> and </mm:think>, or </mm:think>. Mode: {{ mode }}. {% endmacro %}
{%- macro opening() %}{{ {'enabled': '<mm:think>', 'disabled': '</mm:think>', 'adaptive': ''}[mode] }}{% endmacro %}
{%- macro element(name, value) %}§<{{ name }}>{{ content(value) }}§</{{ name }}>{% endmacro %}
{%- macro content(value) %}
  {%- if value is mapping %}{% for k, v in value | items if v is not none %}{{ element(k, v) }}{% endfor %}
  {%- elif value is string %}{{ value }}
  {%- elif value is iterable %}{% for item in value %}{{ element('item', item) }}{% endfor %}
  {%- else %}{{ value | tojson }}{% endif %}
{%- endmacro %}
{%- macro reply(m, is_recent) %}
  {{- '<mm:think>' + m.reasoning_content if m.reasoning_content }}</mm:think>{{ m.content }}
  {%- for call in m.tool_calls %}
    {{- '§<tool_call>\\n' if loop.first }}§<invoke name="{{ call.function.name }}">
    {{- content(call.function.arguments) + '§</invoke>\\n' }}{{ '§</tool_call>' if loop.last }}
  {%- endfor %}
{%- endmacro %}""".replace("§", MARK)
    + _MINIMAX_TURNS
)


def _flat(value):
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def qwen_calls(calls):
    def block(name, arguments):
        parameters = "".join(f"<parameter={key}>\n{_flat(value)}\n</parameter>\n" for key, value in arguments.items())
        return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"

    return "\n\n" + "\n".join(block(*call) for call in calls)


def m2_calls(calls):
    def invoke(name, arguments):
        parameters = "".join(
            f'<parameter name="{key}">{_flat(value)}</parameter>\n' for key, value in arguments.items()
        )
        return f'<invoke name="{name}">\n{parameters}</invoke>\n'

    return f"\n<minimax:tool_call>\n{''.join(invoke(*call) for call in calls)}</minimax:tool_call>"


def m3_content(value, mark=MARK):
    if not isinstance(value, dict | list):
        return _flat(value)
    members = [("item", each) for each in value] if isinstance(value, list) else value.items()
    shown = [(key, each) for key, each in members if each is not None or isinstance(value, list)]
    return "".join(f"{mark}<{key}>{m3_content(each, mark)}{mark}</{key}>" for key, each in shown)


def m3_calls(calls, mark=MARK):
    invokes = [f'{mark}<invoke name="{name}">{m3_content(each, mark)}{mark}</invoke>\n' for name, each in calls]
    return f"{mark}<tool_call>\n{''.join(invokes)}{mark}</tool_call>"


@dataclass(frozen=True)
class Format:
    config: dict
    special: tuple[str, ...]  # the first ends a turn
    unflagged: tuple[str, ...]
    template: str
    write_calls: object
    first_words: str  # of a reply that reasons, where the prompt has not opened the reasoning
    end_of_reasoning: str  # with its white space

    def __call__(self, folder):
        settings = {"chat_template": self.template, "tokenizer_class": "PreTrainedTokenizerFast"}
        tokenizer = small_tokenizer(self.special, self.unflagged)
        return write_files(folder, config=self.config, tokenizer=tokenizer, tokenizer_config=settings)

    def reply(self, text, *calls, reasoning="Hm."):
        """To a prompt that says nothing about thinking."""
        return self.first_words + reasoning + self.end_of_reasoning + self.answer(text, *calls)

    def answer(self, text, *calls):
        return text + (self.write_calls(calls) if calls else "")


_MINIMAX_SPECIAL = ("[e~[", "]~b]", "]~!b[")
M2 = Format(
    {"model_type": "minimax_m2"},
    _MINIMAX_SPECIAL,
    ("<think>", "</think>", "<minimax:tool_call>", "</minimax:tool_call>"),
    M2_TEMPLATE,
    m2_calls,
    "",
    "\n</think>\n\n",
)
M3 = Format(
    {"model_type": "minimax_m3_vl"},
    _MINIMAX_SPECIAL,
    ("<mm:think>", "</mm:think>", MARK, "<tool_call>", "</tool_call>"),
    M3_TEMPLATE,
    m3_calls,
    "<mm:think>",
    "</mm:think>",
)
QWEN = Format(
    {"model_type": "qwen3_5_moe", "text_config": {"eos_token_id": 2}},
    ("<|im_end|>", "<|im_start|>", "<|endoftext|>"),
    ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"),
    QWEN_TEMPLATE,
    qwen_calls,
    "",
    "\n</think>\n\n",
)
FORMATS = {"M2": M2, "M3": M3, "Qwen": QWEN}
REAL_TEMPLATES = {
    "MiniMax-M2.5": (M2, "minimax-m2/chat_template.jinja"),
    "MiniMax-M3": (M3, "minimax-m3/chat_template.jinja"),
    **{f"Qwen{number}": (QWEN, f"qwen3.5/chat_template-{number}.jinja") for number in ("3.5", "3.6", "3.8")},
}


def with_real_template(name, shared_data):
    small, path = REAL_TEMPLATES[name]
    return replace(small, template=(shared_data / path).read_text())
