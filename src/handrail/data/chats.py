"""Rewrites the chats and tools of trainers' data sets into the shapes that requests have."""

import json
import re
from contextlib import suppress
from typing import Any

from handrail.core.errors import InputError
from handrail.core.json_values import Json
from handrail.core.validation import brief
from handrail.data.rows import parse_value
from handrail.protocols.messages import parse_messages

_ASSISTANT_ROLES = frozenset({"assistant", "gpt", "model", "bot"})
_CALL_ROLES = frozenset({"function_call", "tool_call"})
_OTHER_SPELLINGS = {"tool_response": "tool", "function_response": "tool", "chatgpt": "assistant", "bing": "assistant"}
_CHAT_TEXT = re.compile(r"""\s*\[\s*\{(?=.*?["'](role|from)["']\s*:).*\}\s*\]\s*""", re.DOTALL)
_TOOLS_TEXT = re.compile(r"""\s*(\[\s*["']?\s*)?\{|\s*\[\s*\]\s*\Z""")
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)


def role_of(turn: object) -> str:
    return str(turn.get("role") or turn.get("from")).lower() if isinstance(turn, dict) else ""


def is_answer(turn: object) -> bool:
    return role_of(turn) in _ASSISTANT_ROLES


def is_turn(value: object) -> bool:
    """Return whether a value is a chat's turn. One key does not decide it: an email has `from`, for example."""
    if not isinstance(value, dict):
        return False
    return value.keys() >= {"from", "value"} or ("role" in value and ("content" in value or is_answer(value)))


def is_chat(value: object) -> bool:
    return isinstance(value, list) and bool(value) and is_turn(value[0])


def chat_in_cell(cell: object, field: str) -> object:
    """Return the chat that a table's cell spells as JSON, or else the cell as it is."""
    if isinstance(cell, str) and _CHAT_TEXT.fullmatch(cell) and is_chat(chat := parse_value(cell, field)):
        return chat
    return cell


def standard_turns(turns: list[Any], field: str) -> list[Any]:
    """Return a chat with trainers' own kinds of turn replaced by OpenAI's. Other turns stay as they are."""
    chat: list[Any] = []
    for index, turn in enumerate(turns):
        role = role_of(turn)
        if role in _CALL_ROLES:
            calling = _calling_turn(turn.get("content") or turn.get("value"), f"{field}[{index}]")
            if chat and is_answer(chat[-1]):  # ms-swift has a turn for the text, and then one for each call
                before = chat.pop()
                earlier = before["tool_calls"] if isinstance(before.get("tool_calls"), list) else []
                calling = before | {"tool_calls": [*earlier, *calling["tool_calls"]]}
            chat.append(calling)
        elif role in _OTHER_SPELLINGS:
            chat.append(turn | {"role": _OTHER_SPELLINGS[role]})
        elif role in _ASSISTANT_ROLES and turn.get("function_call"):  # OpenAI's older form
            chat.append(turn | {"tool_calls": [turn["function_call"]]})
        elif role == "none" and (pair := _pair_of(turn)):
            chat += pair
        else:
            chat.append(turn)
    return chat


def history_turns(history: object, field: str) -> list[Json]:
    """Return the turns in a `history` column, which is a list of pairs of a question and its answer."""
    pairs = parse_value(history, field) if isinstance(history, str) else history
    if not (isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs)):
        raise InputError(field, f'should be a list of pairs such as ["Hi", "Hello"]; got {brief(history)}.')
    return [turn for question, answer in pairs for turn in exchange(question, answer)]


def exchange(question: object, answer: object) -> list[Json]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def answer_turns(answer: object, field: str) -> list[Any]:
    """Return the turns in an answer's cell, or an empty list if it holds a plain value and not a turn or a chat.

    A chat may repeat the question first, as preference data does. Only what follows the last question is returned.
    """
    if isinstance(answer, str) and answer.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            answer = json.loads(answer)
    turns = [answer] if is_turn(answer) else answer
    if not (isinstance(turns, list) and is_chat(turns)):
        return []
    if role_of(turns[-1]) not in _ASSISTANT_ROLES | _CALL_ROLES:  # it is the JSON that the model should write
        return []
    asked = [index for index, turn in enumerate(turns) if role_of(turn) in ("user", "human")]
    return standard_turns(turns[asked[-1] + 1 :] if asked else turns, field)


def answer_for_output(turn: Json, field: str) -> object:
    """Return an assistant's turn as a job's output has it: its text, or an object if it calls tools."""
    if isinstance(text := turn.get("content", turn.get("value")), str | None) and not turn.get("tool_calls"):
        return text
    [message] = parse_messages([turn], field)
    calls = [{"type": "function", "function": call["function"]} for call in message.get("tool_calls", ())]
    return {"content": message["content"], "tool_calls": calls} if calls else message["content"]


def standard_tools(cell: object, field: str) -> list[Json] | None:
    """Return the tools in a cell in OpenAI's shape, or None if the cell holds something else, such as "a hammer"."""
    tools = parse_value(cell, field) if isinstance(cell, str) and _TOOLS_TEXT.match(cell) else cell
    tools = [tools] if isinstance(tools, dict) else tools
    if not isinstance(tools, list):
        return None
    tools = [parse_value(tool, field) if isinstance(tool, str) and _TOOLS_TEXT.match(tool) else tool for tool in tools]
    if not all(isinstance(tool, dict) for tool in tools):
        return None
    return [tool if "function" in tool else {"type": "function", "function": _without_type(tool)} for tool in tools]


def without_nulls(value: Any) -> Any:
    """Return a value without the keys that are null, which Arrow adds to each object for the keys of other rows."""
    if isinstance(value, dict):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def _without_type(tool: Json) -> Json:
    return {name: value for name, value in tool.items() if name != "type"}


def _calling_turn(content: object, field: str) -> Json:
    """Return the assistant's turn for a call, or a list of calls, that a turn holds as JSON after any thought."""
    turn: Json = {"role": "assistant"}
    if isinstance(content, str):
        if thought := _THOUGHT.match(content):
            turn["reasoning_content"], content = thought[1].strip(), content[thought.end() :]
        content = parse_value(content.strip().removeprefix("<tool_call>").removesuffix("</tool_call>"), field)
    return turn | {"tool_calls": content if isinstance(content, list) else [content]}


def _pair_of(turn: Json) -> list[Json]:
    """Return the two turns of an object such as {"human": ..., "assistant": ...}, which ms-swift reads."""
    question = turn.get("human") or turn.get("user")
    return exchange(question, turn["assistant"]) if question and "assistant" in turn else []
