from dataclasses import replace

import pytest

from handrail.core.output import RequestOutput, Token, ToolCall, join_outputs

pytestmark = pytest.mark.once


def test_text_and_tokens_are_joined_and_the_rest_is_the_last_parts():
    parts = [
        RequestOutput(2, (Token(5),), reasoning="Hm"),
        RequestOutput(2, (Token(6),), text="Ye", reasoning="."),
        RequestOutput(2, (Token(7),), text="s", finish_reason="length", num_prompt_tokens=4, seed=9),
    ]
    tokens = (Token(5), Token(6), Token(7))
    expected = RequestOutput(2, tokens, "Yes", "Hm.", finish_reason="length", num_prompt_tokens=4, seed=9)
    assert join_outputs(parts) == join_outputs([join_outputs(parts)]) == replace(expected, num_reasoning_tokens=2)
    assert not join_outputs(parts[:2]).finished


def test_the_pieces_of_each_tool_call_are_joined_under_its_id_and_name():
    parts = [
        RequestOutput(tool_calls=(ToolCall("a", "f", '{"x"'),)),
        RequestOutput(),
        RequestOutput(tool_calls=(ToolCall("", "", ": 1}"), ToolCall("b", "g", "{", index=1))),
        RequestOutput(tool_calls=(ToolCall("", "", "}", index=1),)),
    ]
    whole = join_outputs(parts)
    assert whole.tool_calls == (ToolCall("a", "f", '{"x": 1}'), ToolCall("b", "g", "{}", index=1))
    assert join_outputs([join_outputs(parts[:3]), parts[3]]) == whole
