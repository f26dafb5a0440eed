"""JSON Schemas of the requests and replies. Names and ranges come from the tables that the parsers themselves use."""

from typing import Any

from handrail.core.sampling import MAX_TOP_TOKENS, SamplingParams
from handrail.protocols.exchange import Json
from handrail.protocols.openai.fields import MAX_TEMPERATURE, PARAMETERS, WITHOUT_EFFECT

_STRING, _INTEGER, _BOOLEAN, _OBJECT = ({"type": kind} for kind in ("string", "integer", "boolean", "object"))
_TEXT = {"type": "string", "minLength": 1}
_COUNT = {"type": "integer", "minimum": 1}
_TOP = {"type": "integer", "minimum": 0, "maximum": MAX_TOP_TOKENS}
_LOGPROB = {"type": ["number", "null"]}
_BOUNDS = {"ge": "minimum", "le": "maximum", "gt": "exclusiveMinimum", "lt": "exclusiveMaximum"}


def ref(name: str) -> Json:
    return {"$ref": f"#/components/schemas/{name}"}


def schemas() -> Json:
    return _requests() | _tgi_replies() | _openai_replies() | {"Text": _STRING, "Object": _OBJECT}


def _either(*kinds: Json) -> Json:
    return {"anyOf": list(kinds)}


def _null_or(kind: Json) -> Json:
    return _either(kind, {"type": "null"})


def _list(item: Json, least: int = 0) -> Json:
    return {"type": "array", "items": item} | ({"minItems": least} if least else {})


def _object(required: Json, optional: Json | None = None) -> Json:
    return {"type": "object", "properties": required | (optional or {}), "required": list(required)}


def _request(required: Json, optional: Json) -> Json:
    return _object(required, {name: _null_or(kind) for name, kind in optional.items()})


def _standard(schema: Any) -> Any:
    """pydantic leaves a bound under its own name when a validator stands between it and the type."""
    if not isinstance(schema, dict):
        return schema
    kept = (item for item in schema.items() if item[0] not in ("title", "default"))
    return {_BOUNDS.get(key, key): _standard(value) for key, value in kept}


def _parameters() -> Json:
    found = {}
    for name, schema in SamplingParams.model_json_schema()["properties"].items():
        kind = schema.pop("anyOf", [{}])[0]
        found[name] = _standard(kind | schema)
    found["stop"] = _either(_STRING, found["stop"])
    found["logit_bias"]["propertyNames"] = {"pattern": "^[0-9]+$"}
    return found


def _requests() -> Json:
    parameters = _parameters()
    openai = {given: parameters[name] for given, name in PARAMETERS.items()} | {
        **{name: {"description": "Any value is accepted."} for name in WITHOUT_EFFECT},
        "temperature": parameters["temperature"] | {"maximum": MAX_TEMPERATURE},
        "n": _COUNT,
        "stream": _BOOLEAN,
        "stream_options": _request({}, {"include_usage": _BOOLEAN}),
        "response_format": ref("Grammar"),
    }
    part = _object({"text": _STRING}, {"type": {"const": "text"}})
    role = {"role": {"enum": ["system", "developer", "user", "assistant", "tool"]}}
    content = {"content": _either(_STRING, _list(part))}
    function = _request({"name": _TEXT}, {"description": _STRING, "parameters": _OBJECT})
    named = _object({"function": _object({"name": _TEXT})}, {"type": {"const": "function"}})
    chat, ids = _list(ref("Message"), 1), _list({"type": "integer", "minimum": 0}, 1)
    prompt = _either(_TEXT, chat)
    options = {"parameters": ref("Parameters"), "stream": _BOOLEAN}
    return {
        "Message": _either(
            _request(role | content, {"name": _STRING, "tool_call_id": _STRING, "reasoning_content": _STRING}),
            _request({"role": {"const": "assistant"}, "tool_calls": _list(ref("ToolCall"), 1)}, content),
        ),
        "Grammar": _either(
            _object({"type": {"enum": ["text", "json_object"]}}),
            _object({"type": {"const": "json_schema"}, "json_schema": _object({"schema": _OBJECT}, {"name": _STRING})}),
            _object({"type": {"enum": ["json_schema", "json_object", "json"]}, "value": _either(_OBJECT, _TEXT)}),
            _object({"type": {"const": "regex"}, "value": _TEXT}),
            _object({"type": {"const": "choice"}, "value": _list(_TEXT, 1)}),
        ),
        "Parameters": _request({}, parameters | {"grammar": ref("Grammar")}),
        "Payload": _either(
            _request({"inputs": _either(_TEXT, chat, _list(prompt, 1))}, options), _request({"messages": chat}, options)
        )
        | {"examples": [{"inputs": "Hello", "parameters": {"max_new_tokens": 20}}]},
        "GenerateRequest": _request({"inputs": _TEXT}, {"parameters": ref("Parameters")})
        | {"examples": [{"inputs": "Once upon a time", "parameters": {"max_new_tokens": 20, "details": True}}]},
        "ChatRequest": _request(
            {"messages": chat},
            openai
            | {
                "tools": _list(_object({"function": function}, {"type": {"const": "function"}})),
                "tool_choice": _either({"enum": ["auto", "none", "required"]}, _TEXT, named),
                "parallel_tool_calls": _BOOLEAN,
                "chat_template_kwargs": _OBJECT,
                "logprobs": _BOOLEAN,
                "top_logprobs": _TOP,
            },
        )
        | {"examples": [{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 20}]},
        "CompletionRequest": _request(
            {"prompt": _either(_TEXT, ids, _list(_either(_TEXT, ids), 1))},
            openai | {"echo": _BOOLEAN, "logprobs": _either(_TOP, {"const": False}), "best_of": _COUNT},
        )
        | {"examples": [{"prompt": "Once upon a time", "max_tokens": 20}]},
        "Instances": _request(
            {"instances": _list(_either(prompt, ref("Payload")), 1)}, {"parameters": ref("Parameters")}
        ),
        "Invocation": _either(*map(ref, ("Payload", "ChatRequest", "CompletionRequest", "Instances"))),
    }


def _tgi_replies() -> Json:
    reason = {"finish_reason": {"enum": ["eos_token", "length", "stop_sequence"]}}
    ending = reason | {"generated_tokens": _INTEGER, "seed": _null_or(_INTEGER)}
    scored = {"id": _INTEGER, "text": _STRING, "logprob": _LOGPROB}
    tokens, text, details = _list(ref("Token")), {"generated_text": _STRING}, {"details": ref("Details")}
    limits = ("concurrent_requests", "best_of", "stop_sequences", "input_tokens", "total_tokens", "client_batch_size")
    counts = dict.fromkeys(("generated_tokens", "input_length", "output_length"), _INTEGER)
    return {
        "Token": _object(scored | {"special": _BOOLEAN}),
        "Details": _object(
            ending | {"prefill": _list(_object(scored)), "tokens": tokens},
            {"top_tokens": _list(tokens), "best_of_sequences": _list(_OBJECT), "cached_tokens": _INTEGER},
        ),
        "Generated": _object(text, details),
        "Replies": _either(
            _list(_object(text, reason | counts | details | {"error": _STRING})),
            # With the settings error_format and reply_format.
            _list(_object({"error": _STRING})),
            _list(_STRING),
            _STRING,
        ),
        "TokenEvent": _object(
            {
                "index": _INTEGER,
                "token": ref("Token"),
                "generated_text": _null_or(_STRING),
                "details": _null_or(_object(ending | {"input_length": _INTEGER})),
            },
            {"top_tokens": tokens},
        ),
        "Spans": _list(_object({"id": _INTEGER, "text": _STRING, "start": _INTEGER, "stop": _INTEGER})),
        "ChatSpans": _object({"tokenize_response": ref("Spans"), "templated_text": _STRING}),
        "Info": _object(
            dict.fromkeys(("model_id", "router", "version"), _STRING)
            | {f"max_{name}": _INTEGER for name in limits}
            | {"validation_workers": _INTEGER, "plan": _OBJECT},
            dict.fromkeys(("model_sha", "model_pipeline_tag", "sha", "docker_label"), _null_or(_STRING)),
        ),
        "TgiError": _object({"error": _STRING, "error_type": _STRING}),
        "AnyReply": _either(
            *map(ref, ("Replies", "ChatCompletion", "TextCompletion")), _object({"predictions": {"type": "array"}})
        ),
        "AnyEvent": _either(*map(ref, ("TokenEvent", "ChatChunk", "TextCompletion"))),
        "AnyError": _either(ref("TgiError"), ref("OpenAiError")),
    }


def _openai_replies() -> Json:
    scored = {"token": _STRING, "logprob": _LOGPROB, "bytes": _list(_INTEGER)}
    logprobs = _object({"content": _list(_object(scored | {"top_logprobs": _list(_object(scored))}))})
    text_logprobs = {
        "tokens": _list(_STRING),
        "token_logprobs": _list(_LOGPROB),
        "top_logprobs": _list(_null_or(_OBJECT)),
        "text_offset": _list(_INTEGER),
    }
    said = {"role": {"const": "assistant"}, "content": _null_or(_STRING)}
    thought = {"reasoning_content": _STRING}
    part = _object({"index": _INTEGER, "function": _object({"arguments": _STRING}, {"name": _STRING})}, {"id": _STRING})
    usage = _object(
        dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens"), _INTEGER),
        {"prompt_tokens_details": _object({"cached_tokens": _INTEGER})},
    )
    error = {"message": _STRING, "type": _STRING, "param": _null_or(_STRING), "code": _null_or(_STRING)}

    def envelope(kind: str, own: Json, scores: Json) -> Json:
        reason = {"enum": ["stop", "length", "tool_calls", None]}
        choice = _object({"index": _INTEGER, "logprobs": _null_or(scores), "finish_reason": reason} | own)
        head = dict.fromkeys(("id", "model", "system_fingerprint"), _STRING) | {"created": _INTEGER}
        return _object(head | {"object": {"const": kind}, "choices": _list(choice)}, {"usage": _null_or(usage)})

    return {
        "ToolCall": _object(
            {"function": _object({"name": _STRING, "arguments": _STRING})},
            {"id": _STRING, "type": {"const": "function"}},
        ),
        "ChatCompletion": envelope(
            "chat.completion", {"message": _object(said, thought | {"tool_calls": _list(ref("ToolCall"))})}, logprobs
        ),
        "ChatChunk": envelope(
            "chat.completion.chunk", {"delta": _object({}, said | thought | {"tool_calls": _list(part)})}, logprobs
        ),
        "TextCompletion": envelope("text_completion", {"text": _STRING}, _object(text_logprobs)),
        "Model": _object({"id": _STRING, "object": {"const": "model"}, "created": _INTEGER, "owned_by": _STRING}),
        "Models": _object({"object": {"const": "list"}, "data": _list(ref("Model"))}),
        "OpenAiError": _object({"error": _object(error), "error_type": _STRING}),
    }
