"""What a JSON Schema needs before llguidance sees it."""

from collections.abc import Iterator, Mapping
from typing import Any

from handrail.core.errors import InputError

# One space, or one line break and its indentation: a model that prefers whitespace soon runs out of it.
_OPTIONS = {"whitespace_pattern": r"\x20|\x0A[\x20\x09]{0,20}"}
_STRUCTURE = frozenset({"type", "properties", "required", "items", "prefixItems", "additionalProperties"})
_REFERRING = frozenset({"$ref", "anyOf", "oneOf"})
_CONSTRAINING = _STRUCTURE | _REFERRING | {"enum", "const", "allOf", "patternProperties", "pattern", "format"}
_NAMED_PARTS = ("properties", "patternProperties", "$defs", "definitions")
_PARTS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf")


def for_llguidance(schema: Mapping[str, Any], field: str) -> dict[str, Any]:
    if _CONSTRAINING.isdisjoint(schema):
        raise InputError(
            field, "has an empty schema, without `type` or `properties`. Add them, or ask for type json_object."
        )
    targets = _targets(schema)
    if not _can_end(targets):
        raise InputError(field, "has a schema that nothing satisfies, as it requires itself. Make the $ref optional.")
    if any(map(_counts_free_keys, _walk(schema))):
        raise InputError(
            field,
            "has a minProperties that cannot be enforced, as keys that are not listed may repeat. Name the keys in "
            "`required`, or list them and set additionalProperties to false.",
        )
    # Where schemas are intersected or told apart, closing one of them would change what the others mean.
    independent = not any(_intersects(part, targets) for part in _walk(schema))
    # A caller's own x-guidance could switch off the checks that make a reply valid.
    return {**(_closed(schema) if independent else schema), "x-guidance": _OPTIONS}


def _walk(schema: Any) -> Iterator[Mapping[str, Any]]:
    if isinstance(schema, list):
        for part in schema:
            yield from _walk(part)
    elif isinstance(schema, Mapping):
        yield schema
        yield from _walk([schema[key] for key in _PARTS if key in schema])
        yield from _walk([list(schema[key].values()) for key in _NAMED_PARTS if isinstance(schema.get(key), Mapping)])


def _counts_free_keys(schema: Mapping[str, Any]) -> bool:
    """A grammar cannot keep two unlisted keys apart, and a parser would count them once."""
    least = schema.get("minProperties")
    closed = schema.get("additionalProperties") is False and "patternProperties" not in schema
    return isinstance(least, int | float) and least > len(set(_required(schema))) + 1 and not closed


def _targets(root: Mapping[str, Any]) -> dict[str, Any]:
    """What the usual references point at."""
    targets = {"#": root}
    for key in ("$defs", "definitions"):
        if isinstance(root.get(key), Mapping):
            targets |= {f"#/{key}/{name}": part for name, part in root[key].items()}
    return targets


def _tagged(options: Any, targets: Mapping[str, Any]) -> bool:
    """Whether one required string tells the options apart, as in pydantic's discriminated unions."""
    try:
        objects = [targets[option["$ref"]] if "$ref" in option else option for option in options]
        if any(one["type"] != "object" for one in objects):
            return False
        tags = [{key: one["properties"][key].get("const") for key in _required(one)} for one in objects]
        columns = ([tag.get(key) for tag in tags] for key in tags[0])
        return any(all(isinstance(tag, str) for tag in column) and len(set(column)) == len(tags) for column in columns)
    except (LookupError, TypeError, AttributeError):  # some other shape, valid or not
        return False


def _intersects(schema: Mapping[str, Any], targets: Mapping[str, Any]) -> bool:
    if "allOf" in schema or "patternProperties" in schema:
        return True
    if "oneOf" in schema and not _tagged(schema["oneOf"], targets):
        return True
    return not _REFERRING.isdisjoint(schema) and len((_CONSTRAINING - {"type"}).intersection(schema)) > 1


def _closed(schema: Any) -> Any:
    """An object that lists its properties gets no others unless it asks for them: models invent keys without end."""
    if isinstance(schema, list):
        return [_closed(part) for part in schema]
    if not isinstance(schema, Mapping) or "enum" in schema or "const" in schema:
        return schema
    closed = dict(schema) | {key: _closed(schema[key]) for key in _PARTS if key in schema}
    for key in _NAMED_PARTS:
        if isinstance(schema.get(key), Mapping):
            closed[key] = {name: _closed(part) for name, part in schema[key].items()}
    if "oneOf" in closed:  # tagged, so the same as anyOf, which llguidance cannot always prove through a $ref
        closed["anyOf"] = closed.pop("oneOf")
    listed = schema.get("properties")
    sufficient = isinstance(listed, Mapping) and listed and all(name in listed for name in _required(schema))
    if sufficient and "minProperties" not in schema:
        closed.setdefault("additionalProperties", False)
    return closed


def _required(schema: Mapping[str, Any]) -> list[str]:
    names = schema.get("required")
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def _can_end(targets: Mapping[str, Any]) -> bool:
    """False if every instance would have to hold another, without end. llguidance accepts such a schema."""
    endless = set(targets)

    def ends(schema: Any) -> bool:
        if not isinstance(schema, Mapping):
            return True
        needed = list(schema["allOf"]) if isinstance(schema.get("allOf"), list) else []
        if schema.get("type") == "object" and isinstance(schema.get("properties"), Mapping):
            needed += [schema["properties"].get(name) for name in _required(schema)]
        if schema.get("type") == "array" and schema.get("minItems") and "prefixItems" not in schema:
            needed.append(schema.get("items"))
        choices = [schema[key] for key in ("anyOf", "oneOf") if isinstance(schema.get(key), list) and schema[key]]
        refers = isinstance(schema.get("$ref"), str) and schema["$ref"] in endless
        return not refers and all(map(ends, needed)) and all(any(map(ends, options)) for options in choices)

    # Each round settles one more link of a chain of references. A longer chain is given the benefit of the doubt.
    for _ in range(16):
        settled = {name for name in endless if ends(targets[name])}
        if not settled or "#" in settled:
            return bool(settled)
        endless -= settled
    return True
