"""Chat templates with the quirks that real ones have."""

_TURN = "<|open|>{{ m.role }}\n{{ m.content }}<|close|>\n"
_PROMPT = "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"


def turns(body=_TURN, start=""):
    return start + "{% for m in messages %}" + body + "{% endfor %}" + _PROMPT


PLAIN = turns()
WITH_BOS = turns(start="{{ bos_token }}")
TRIMMING = turns(_TURN.replace("m.content", "m.content | trim"))
DROPS_SYSTEM = turns("{% if m.role in ['user', 'assistant'] %}" + _TURN + "{% endif %}")
SHAREGPT = turns(
    "<|open|>{{ {'human': 'user', 'gpt': 'assistant', 'system': 'system'}[m['from']] }}\n{{ m.value }}<|close|>\n"
)
PARTS = turns(_TURN.replace("{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}"))
# Refuses a system role and neighbours of one role, and ends an answer with the EOS.
STRICT = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Take turns.') }}{% endif %}"
    "{{ '[ASK] ' ~ m.content ~ ' [/ASK]' if m.role == 'user' else m.content ~ eos_token }}{% endfor %}"
)
# Shows the system message only beside a final user turn.
LATE_SYSTEM = (
    "{% for m in messages if m.role != 'system' %}"
    "{% if loop.last and m.role == 'user' and messages[0].role == 'system' %}{{ messages[0].content }}{% endif %}"
    + _TURN
    + "{% endfor %}"
    + _PROMPT
)
WORDS = (
    "{% for m in messages %}### {{ m.role | title }}:\n{{ m.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}### Assistant:\n{% endif %}"
)


def with_tools(calls, tools="{{ tools | tojson }}"):
    """`calls` writes `m.tool_calls`."""
    body = (
        "{% if m.tool_calls %}<|open|>assistant\n" + calls + "<|close|>\n"
        "{% elif m.role == 'tool' %}<|open|>result {{ m.tool_call_id }}\n{{ m.content }}<|close|>\n"
        "{% else %}" + _TURN + "{% endif %}"
    )
    return turns(body, start="{% if tools %}<|open|>tools\n" + tools + "<|close|>\n{% endif %}")


_EACH = "{% for c in m.tool_calls %}"
_NEXT_LINE = "{{ '' if loop.first else '\\n' }}"
TAGGED_CALLS = with_tools(_EACH + _NEXT_LINE + "<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}")
LISTED_CALLS = with_tools(
    _EACH + "{% if c.id | length != 9 %}{{ raise_exception('Bad id.') }}{% endif %}{% endfor %}"
    "[TOOL_CALLS] {{ m.tool_calls | map(attribute='function') | list | tojson }}"
)
BARE_CALLS = with_tools(
    "{% if m.tool_calls | length > 1 %}{{ raise_exception('One call.') }}{% endif %}"
    "{% set f = m.tool_calls[0].function %}{{ {'name': f.name, 'parameters': f.arguments} | tojson }}"
)
TEXT_ARGUMENTS = with_tools(
    _EACH + "{{ c.function.name + ' ' + c.function.arguments }}{% endfor %}",
    tools="{% for t in tools %}{{ t.function.name + ': ' + t.function.description }}{% endfor %}",
)
THINKING = PLAIN + "{% if add_generation_prompt and think is false %}<think></think>{% endif %}"
OPENS_THINKING = THINKING + "{% if add_generation_prompt %}<think>\n{% endif %}"


def endless():
    return "{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}"


def on_word(word, code):
    """Runs `code` for a chat that ends with `word`, and so not at load."""
    return f"{{% if messages[-1].content == '{word}' %}}{code}{{% endif %}}{PLAIN}"
