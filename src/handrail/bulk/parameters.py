"""The parameters that one call from Python gives to all of its rows."""

from collections.abc import Mapping
from dataclasses import replace

from handrail.bulk.schema import ReplySchema
from handrail.core.errors import InputError
from handrail.core.json_values import Json
from handrail.core.sampling import wants_sampling
from handrail.data.rows import Row
from handrail.protocols.tgi.parameters import ALIASES
from handrail.service.call import Call
from handrail.service.interface import Service

_ALIASES = ALIASES | {"system": "system_prompt"}
# A row that sets one of these does not get the shared parameter beside it, which would overrule or contradict its own.
_DISPLACES = {
    "model": "adapter_id",
    "max_length": "max_new_tokens",
    "grammar": "candidate_labels",
    "candidate_labels": "grammar",
    "ignore_eos": "eos_token_id",
    "eos_token_id": "ignore_eos",
}


class SharedParameters:
    """Parameters for the rows that do not set their own. Raises InputError if no row could be answered with them."""

    def __init__(self, service: Service, parameters: Mapping[str, object], schema: ReplySchema | None) -> None:
        self.values = {name: value for name, value in parameters.items() if value is not None}
        self._wants_json = schema is not None
        if schema:
            if "grammar" in self.values:
                raise InputError("schema", "and grammar both say what a reply must match. Give one of them.")
            self.values["grammar"] = {"type": "json_schema", "value": schema.json_schema}
        if isinstance(tools := self.values.get("tools"), list | tuple) and any(map(callable, tools)):
            fix = "For a function, give transformers.utils.get_json_schema(function), as chat templates get it."
            raise InputError("tools", f"should be definitions in JSON. {fix}")
        if self.values and not service.custom:  # a handler's own `__call__` may take any parameters
            self._check(service)

    def apply(self, row: Row) -> Row:
        """Return the row with these parameters added, except those that it has under any name or overrules."""
        own = row.payload.get("parameters") or {}
        if not self.values or not isinstance(own, Mapping):  # the row is refused for that later
            return row
        own = {name: value for name, value in own.items() if value is not None}
        inputs = row.payload.get("inputs")
        beside_chat = inputs if isinstance(inputs, Mapping) and "messages" in inputs else {}
        places = (beside_chat, row.payload, row.tool_options or {}, own)
        given = {_ALIASES.get(name, name): it for place in places for name, it in place.items() if it is not None}
        taken = {*given, *(other for name, other in _DISPLACES.items() if given.get(name))}
        if wants_sampling(given, "handler"):
            taken.update(name for name in ("do_sample", "temperature") if not self.values.get(name))
        shared = {name: value for name, value in self.values.items() if _ALIASES.get(name, name) not in taken}
        tool_options = row.tool_options and row.tool_options | _pop(shared, "tool_choice", "parallel_tool_calls")
        payload = row.payload | {"parameters": shared | own}
        return replace(row, payload=payload, tool_options=tool_options, wants_json=self._wants_json)

    def _check(self, service: Service) -> None:
        """Try the parameters on a prompt that is never answered, and that no hook sees."""
        values = dict(self.values)
        if "tools" not in values:  # the rows may bring them
            _pop(values, "tool_choice", "parallel_tool_calls")
        try:
            requests = Call(service, {"inputs": "?", "parameters": values}, stream=False).parse()
            if "preprocess" not in service.hook_names:
                service.prepare(requests)
        except InputError as error:
            name = error.field.removeprefix("parameters.").partition(".")[0].partition("[")[0]
            if name == "grammar" and self._wants_json:
                raise InputError("schema", error.problem) from None
            if name in {*values, *map(_ALIASES.get, values)}:  # other errors are those of the prompt
                raise


def _pop(values: Json, *names: str) -> Json:
    return {name: values.pop(name) for name in names if name in values}
