"""Makes a captured request into a row that asks what its caller asked."""

from collections.abc import Collection

from handrail.core.errors import InputError
from handrail.core.json_values import Json
from handrail.core.validation import brief
from handrail.data.rows import ADAPTER, MODEL, Row

# Columns of the rows that `capture_files.py` joins. Only a correction is an answer, and never the model's own reply.
REQUEST, CAPTURED_REPLY, CORRECTION = "captured_request", "captured_reply", "correction"
RATING = "rating"
ENDING = "captured_ending"  # the captured reply's `finish_reason`, or "rewritten" if a hook changed its text

_TOOL_KEYS = ("tools", "tool_choice", "parallel_tool_calls")
_NOT_ASKED_AGAIN = ("stream", MODEL, ADAPTER)


def capture_row(number: int, fields: Json, adapter_names: Collection[str], fault: str | None) -> Row:
    """Return the row for a captured request. It goes to the adapter that answered it, if the job has one so named."""
    request, own, route = fields.get(REQUEST), dict(fields), str(fields.get("route"))
    try:
        if not isinstance(request, dict):
            raise TypeError
        payload, hook_fields = _payload(request), dict(request.get("hook_fields", {}))
    except (TypeError, ValueError):
        problem = InputError(REQUEST, f"should be a request as the server stored it; got {brief(request)}.")
        return Row(number, own, {}, fault or str(problem))
    if isinstance(model := fields.get(MODEL), str) and model in adapter_names:
        payload[ADAPTER] = model
    is_raw, is_chat = bool(request.get("raw")), "messages" in request
    options = {"strip": False} if is_raw else {}
    if route.startswith("/generate") or (is_chat and route.startswith("/v1/")):
        options |= {"fill_context": True, "split_reasoning": is_chat}
    chat_options = {
        "continue_final_message": bool(request.get("continue_final_message")),
        "reasoning_effort": request.get("reasoning_effort"),
        "effort_field": None,  # the server has let the effort pass
        "system_suffix": str(request.get("system_suffix", "")),
    }
    return Row(
        number,
        own,
        payload,
        fault,
        used=(REQUEST,),
        answer=fields.get(CORRECTION),
        answer_column=CORRECTION,
        tool_options={key: request[key] for key in _TOOL_KEYS if key in request} or None,
        is_formatted=is_raw,
        caller_fields=hook_fields,
        request_options=options,
        chat_options=chat_options if is_chat else None,
    )


def is_whole_reply(ending: object) -> bool:
    """Return whether a captured reply with this ending is all that the model had to say, in its own words."""
    return ending in ("eos_token", "stop_sequence")


def _payload(request: Json) -> Json:
    if "payload" in request:  # it went to a handler's own `__call__`
        payload = {key: value for key, value in dict(request["payload"]).items() if key not in _NOT_ASKED_AGAIN}
        if isinstance(parameters := payload.get("parameters"), dict):
            payload["parameters"] = {key: value for key, value in parameters.items() if key != ADAPTER}
        return payload
    fields = dict(request.get("fields", {}))
    prompt = {key: request[key] for key in ("messages", "inputs") if request.get(key)}
    if fields:
        prompt = fields | prompt if prompt else {"inputs": fields}
    prompt = prompt or dict(request.get("hook_fields", {}))  # `preprocess` made the prompt of the caller's own keys
    return prompt | {key: request[key] for key in ("parameters", "user") if key in request}
