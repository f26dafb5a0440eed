"""Small templates that write thoughts and calls as current families do, and tokenizers for them."""

import re

from tests.support.tokenizers import build

_TOOLS = "{% if tools %}<|open|>tools\n{{ tools | tojson }}<|close|>{% endif %}"
_VALUE = "{{ value if value is string else value | tojson }}"


def _template(call, thought="<think>\n{}\n</think>\n\n", around="{}", macros=""):
    """`call` writes the function `f`, and `around` all calls."""
    calls = "{% for f in m.tool_calls | map(attribute='function') %}" + call + "{% endfor %}"
    return (
        macros + _TOOLS + "{% for m in messages %}<|open|>{{ m.role }}\n"
        "{% if m.reasoning_content %}" + thought.replace("{}", "{{ m.reasoning_content }}") + "{% endif %}"
        "{{ m.content }}{% if m.tool_calls %}" + around.replace("{}", calls) + "{% endif %}<|close|>{% endfor %}"
        "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
    )  # fmt: skip


def _pairs(pair, separator="", order="items"):
    between = "{{ '' if loop.last else '" + separator + "' }}"
    return "{% for key, value in f.arguments | " + order + " %}" + pair + between + "{% endfor %}"


_MARKED = (
    '{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>'
    "{% elif v is mapping %}{{ '{' }}{% for k, x in v | dictsort %}{{ k }}:{{ show(x) }}{{ '' if loop.last else ',' }}"
    "{% endfor %}{{ '}' }}{% elif v is sequence %}[{% for x in v %}{{ show(x) }}{{ '' if loop.last else ',' }}"
    "{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_PYTHON = (
    "{{ f.name }}(" + _pairs("{{ key }}={{ ([value] | string)[1:-1] }}", ", ") + "){{ '' if loop.last else ', ' }}"
)

XML = _template(
    "<tool_call>\n<function={{ f.name }}>\n"
    + _pairs("<parameter={{ key }}>\n" + _VALUE + "\n</parameter>\n")
    + "</function>\n</tool_call>\n"
)
KEYED = _template(
    "{{ '\\n' }}<tool_call>{{ f.name }}\n"
    + _pairs("<arg_key>{{ key }}</arg_key>\n<arg_value>" + _VALUE + "</arg_value>\n")
    + "</tool_call>"
)
MARKED = _template(
    "<|tool_call>call:{{ f.name }}{{ show(f.arguments) }}<tool_call|>",
    "<|channel>thought\n{}\n<channel|>",
    "{}",
    _MARKED,
)
NAMED = _template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", "[THINK]{}[/THINK]")
PYTHON = _template(_PYTHON, around="<|tool_call_start|>[{}]<|tool_call_end|>")
BARE_PYTHON = _template(_PYTHON, around="[{}]")
CHANNELS = (
    _TOOLS + "{% for m in messages %}{% if m.role != 'assistant' %}"
    "<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>"
    "{% else %}{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% if m.thinking and m.content and m.tool_calls %}{{ raise_exception('Not all three.') }}{% endif %}"
    "<|start|>assistant{% if m.tool_calls %}{% set f = m.tool_calls[0].function %} to=functions.{{ f.name }}"
    "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
    "{% else %}<|channel|>final<|message|>{{ m.content }}{{ '<|close|>' if loop.last else '<|end|>' }}{% endif %}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)  # fmt: skip
THOUGHT_PARTS = (
    _template("")
    .replace(
        "{{ m.content }}",
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{{ '[THINK]' ~ part.thinking ~ '[/THINK]' if part.type == 'thinking' else part.text }}{% endfor %}{% endif %}",
    )
    .replace("m.reasoning_content", "false")
)
# No format that Handrail knows, and its description.
UNKNOWN = _template(
    "<|do|>{{ f.name }}" + _pairs("<|key|>{{ key }}=" + _VALUE + "<|yek|>") + "<|done|>", "<|muse|>{}<|say|>"
)
DESCRIPTION = {
    "start_anchor": "<|open|>assistant\n",
    "fields": {
        "thinking": {"open": "<|muse|>", "close_pattern": r"<\|say\|>\s*"},
        "tool_calls": {
            "open_pattern": r"<\|do\|>(?P<name>\w+)",
            "close": "<|done|>",
            "repeats": True,
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<\|key\|>(?P<key>\w+)=(?P<value>.*?)<\|yek\|>"},
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "<|close|>"},
    },
}


def marks_of(template):
    return sorted(set(re.findall(r"<\|[^|<>]+\|?>|<\w+\|>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call)>", template)))


def tokenizer_for(template, *more):
    """Every mark is a special token."""
    tokenizer = build("bytes", template, special=())
    tokenizer.add_tokens([*marks_of(template), *more], special_tokens=True)
    return tokenizer
