"""The formats in which models write thoughts and tool calls: a table of known ones, and a model's `response_template`.

A format is a tuple of `Region`s. A mark is a piece of text, such as `<think>`, that opens or closes a region.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from handrail.core.output_format import Region
from handrail.outputs.scanner import compile_pattern
from handrail.outputs.tool_calls import CONTENT_PARSERS

# Repeats are bounded, so that little text is held back while a mark may be coming.
_GAP = r"\s{0,64}"
_NAME = r"(?P<name>[^\s<>\[\]{}\"]{1,128})"
_OBJECT = rf"{_GAP}(?=\{{)"
_PYTHON_LIST = rf"{_GAP}(?=\[[\w.-]{{1,128}}\({_GAP}(?:\)|[\w-]{{1,128}} ?=))"
_COMMA = f"{_GAP},{_OBJECT}"
_LIST = rf"{_GAP}\[{_OBJECT}"
_RECIPIENT = rf"to=functions\.{_NAME}"
_CONTENT_TYPE = r" ?(?:<\|constrain\|>)? ?\w{0,16}<\|message\|>"


def _thought(open: str, close: str) -> Region:
    return Region("reasoning", re.escape(open), re.escape(close), leading=True)


def _mark(*marks: str) -> Region:
    return Region("mark", "|".join(map(re.escape, marks)))


def _calls(open: str, close: str = "", content: str = "json", **options: Any) -> Region:
    return Region("tool_calls", open, close, content, **options)


THINK = _thought("<think>", "</think>")
# Call formats that are parsed for every model: Hermes and Qwen, Granite 3.1's list, Mistral until v0.3, Llama 3.1, and
# Llama 3.2's Python.
COMMON_CALLS = (
    _calls(f"<tool_call>{_OBJECT}", f"{_GAP}</tool_call>"),
    _calls(f"<tool_call>{_LIST}", rf"{_GAP}\](?:{_GAP}</tool_call>)?", link=_COMMA),
    _calls(rf"\[TOOL_CALLS\]{_GAP}\[?{_OBJECT}", rf"{_GAP}\]", link=_COMMA),
    _calls(rf"<\|python_tag\|>{_OBJECT}", link=f"{_GAP};{_OBJECT}"),
    _calls(r"(?=\{)", link=f"{_GAP};?{_OBJECT}", leading=True),
    _calls(f"(?={_LIST})", leading=True),
    _calls(_PYTHON_LIST, content="python-call-list", leading=True),
)
COMMON_MARKS = frozenset({"<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|python_tag|>"})
# Tokens with which a model stops to wait for a tool's result, in place of its usual end of turn.
CALL_ENDS = ("<|call|>", "<|tool_response>", "<|observation|>", "<|eom_id|>", "<|eom|>")

# Each format is keyed by a piece of text that appears only in a template or a vocabulary that uses it.
FORMATS: Mapping[str, tuple[Region, ...]] = {
    "</think>": (THINK,),
    "[/THINK]": (_thought("[THINK]", "[/THINK]"),),
    # Qwen3-Coder, Qwen3.5 and Nemotron 3
    "<parameter=": (
        _calls(
            f"(?:<tool_call>{_GAP})?<function={_NAME}>",
            f"</function>(?:{_GAP}</tool_call>)?",
            "xml-inline",
            content_args={"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
        ),
    ),
    # GLM
    "<arg_key>": (
        _calls(
            f"<tool_call>{_GAP}{_NAME}(?={_GAP}<(?:arg_key|/tool_call)>)",
            "</tool_call>",
            "xml-inline",
            content_args={"tag_pattern": r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"},
        ),
    ),
    # Gemma 4
    "<channel|>": (_thought("<|channel>thought", "<channel|>"),),
    "<tool_call|>": (
        _calls(
            rf"<\|tool_call>call:{_NAME}{_OBJECT}",
            rf"{_GAP}<tool_call\|>",
            content_args={"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        ),
    ),
    # gpt-oss. A reply is several messages, and a call names its tool before or after its channel.
    "<|channel|>": (
        _thought("<|channel|>analysis<|message|>", "<|end|>"),
        _mark("<|start|>assistant", "<|end|>"),
        Region("mark", rf"<\|channel\|>(?:final|commentary){_CONTENT_TYPE}"),
        _calls(rf"{_RECIPIENT} ?<\|channel\|>(?:commentary|analysis){_CONTENT_TYPE}", leading=True),
        _calls(rf"<\|channel\|>(?:commentary|analysis) {_RECIPIENT}{_CONTENT_TYPE}"),
    ),
    # Granite 3 and Phi-4-mini
    "<|tool_call|>": (
        _calls(rf"<\|tool_call\|>{_LIST}", rf"{_GAP}\](?:{_GAP}<\|/tool_call\|>)?", link=_COMMA),
        _calls(rf"<\|tool_call\|>{_OBJECT}", rf"{_GAP}<\|/tool_call\|>"),
    ),
    # Llama-Nemotron and Nemotron Nano 2
    "</TOOLCALL>": (_calls(f"<TOOLCALL>{_LIST}", rf"{_GAP}\]{_GAP}</TOOLCALL>", link=_COMMA),),
    # Current Mistral
    "[ARGS]": (_calls(rf"\[TOOL_CALLS\] ?{_NAME}(?:\[CALL_ID\]\w{{1,64}})?\[ARGS\]"),),
    # LFM2
    "<|tool_call_start|>": (_calls(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", "python-call-list"),),
    # Llama 4
    "<|python_start|>": (
        _calls(rf"<\|python_start\|>{_PYTHON_LIST}", r"<\|python_end\|>", "python-call-list"),
        _calls(rf"<\|python_end\|>{_OBJECT}", link=_OBJECT),
        _mark("<|python_start|>", "<|python_end|>"),
    ),
    # DeepSeek V3, and V3.1
    "<｜tool▁sep｜>": (
        _calls(
            f"(?:<｜tool▁calls▁begin｜>)?<｜tool▁call▁begin｜>(?:function<｜tool▁sep｜>)?{_NAME}(?:\n```json|<｜tool▁sep｜>)",
            f"{_GAP}(?:```)?<｜tool▁call▁end｜>(?:<｜tool▁calls▁end｜>)?",
        ),
    ),
    # Command
    "<|END_THINKING|>": (_thought("<|START_THINKING|>", "<|END_THINKING|>"),),
    "<|START_RESPONSE|>": (_mark("<|START_RESPONSE|>", "<|END_RESPONSE|>"),),
    "<|START_ACTION|>": (_calls(rf"<\|START_ACTION\|>{_LIST}", rf"{_GAP}\]{_GAP}<\|END_ACTION\|>", link=_COMMA),),
    # Jamba
    "</tool_calls>": (_calls(f"<tool_calls>{_LIST}", rf"{_GAP}\]{_GAP}</tool_calls>", link=_COMMA),),
}

_THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")
_AS_WRITTEN = {"name": "text", "args": {"strip": False}}


def from_response_template(template: Any) -> tuple[Region, ...]:
    """Convert a transformers `response_template` to regions, or raise ValueError.

    Only its thoughts, tool calls and content are converted. Any other field stays in the reply's text.
    """
    try:
        if template.get("version", 1) != 1:
            raise ValueError(f"its version is {template['version']!r}, and only 1 is known")
        regions = tuple(_own_regions(template))
        for region in regions:
            _check(region)
    except (AttributeError, KeyError, TypeError):
        raise ValueError("it does not have the shape that transformers gives one") from None
    return regions


def _check(region: Region) -> None:
    if region.kind == "tool_calls" and region.content not in CONTENT_PARSERS:
        raise ValueError(f"its calls have the content {region.content!r}, which is not known")
    for pattern in (region.open, region.close, region.content_args.get("tag_pattern", "")):
        compile_pattern(pattern)
    for pair in region.content_args.get("string_delims", ()):
        if len(pair) != 2 or not all(mark and isinstance(mark, str) for mark in pair):
            raise ValueError("its string_delims are not pairs of marks")


def _own_regions(template: Mapping[str, Any]) -> Iterator[Region]:
    for name, field in template["fields"].items():
        open, close = _pattern(field, "open"), _pattern(field, "close")
        if name == "content":
            # Where the answer has a mark of its own, each part of a reply may start as a new message.
            yield from (
                Region("mark", mark) for mark in (open, close, open and _pattern(template, "start_anchor")) if mark
            )
        elif name in _THOUGHT_FIELDS and close:
            yield Region("reasoning", open, close, leading=not open)
        elif name == "tool_calls" and open:
            options = {key: field[key] for key in ("transform", "transform_each") if key in field}
            content_args = {"value_parser": _AS_WRITTEN, **field.get("content_args", {})}
            yield _calls(open, close, str(field.get("content")), content_args=content_args, **options)


def _pattern(field: Mapping[str, Any], key: str) -> str:
    literals = field.get(key, ())
    literals = [literals] if isinstance(literals, str) else sorted(literals, key=len, reverse=True)
    return str(field.get(f"{key}_pattern") or "|".join(map(re.escape, literals)))


def spelling(pattern: str) -> str:
    """Return the shortest text that the first alternative of a regular expression matches.

    Return "" unless that alternative is only literal text and optional whitespace.
    """
    option = re.sub(r"(?:\\[sn]|\s)[*?]", "", re.split(r"(?<!\\)\|", pattern)[0]).replace(r"\n", "\n")
    plain = re.fullmatch(r"(?:\\\W|[^\\.^$*+?{(\[])*", option)
    return re.sub(r"\\(\W)", r"\1", option) if plain else ""
