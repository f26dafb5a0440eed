"""JSON Schemas: their checking and rewriting for llguidance, and the types that they allow."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import groupby, takewhile
from typing import Any

from handrail.core.errors import InputError

# The most optional properties that may come next at one point; a token's cost grows with its square.
MAX_OPTIONAL = 1000
# Allow one space, or one line break and its indentation, so that a model cannot write whitespace without end.
_OPTIONS = {"whitespace_pattern": r"\x20|\x0A[\x20\x09]{0,20}"}
_STRUCTURE = frozenset({"type", "properties", "required", "items", "prefixItems", "additionalProperties"})
_REFERRING = frozenset({"$ref", "anyOf", "oneOf"})
_CONSTRAINING = _STRUCTURE | _REFERRING | {"enum", "const", "allOf", "patternProperties", "pattern", "format"}
_NAMED_PARTS = ("properties", "patternProperties", "$defs", "definitions")
_PARTS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_FORMATS = ("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_ANNOTATIONS = frozenset({"title", "description", "default", "examples", "deprecated", "$comment"})
# The pattern for an email address in some versions of zod, and one that matches the same without look-ahead.
_EMAIL_END = r"[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
_ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)" + _EMAIL_END
_PLAIN_EMAIL = r"^([A-Za-z0-9_'+\-]+\.)*[A-Za-z0-9_'+\-]*" + _EMAIL_END


def for_llguidance(schema: Mapping[str, Any], field: str) -> dict[str, Any]:
    # A copy, to be changed in place. Under an older draft's name, llguidance would ignore the later keywords.
    schema = json.loads(json.dumps({key: value for key, value in schema.items() if key != "$schema"}))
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
    parts = list(_walk(schema))
    # Making a schema stricter is safe, except inside a oneOf whose options may overlap, where it hides the overlap.
    tags = [(part["oneOf"], _tag(part, targets)) for part in parts if "oneOf" in part]
    told_apart = all(tag is not None for _, tag in tags)
    if told_apart:
        for options, tag in tags:
            for option in _options(options, targets):
                option["required"] = list(dict.fromkeys([*_required(option), tag]))
        for part in parts:
            if isinstance(options := part.get("anyOf"), list) and any(map(_is_number, options)):
                part["anyOf"] = [False if _is_decimal_text(option) else option for option in options]
    if (most := max(_most_optional(part, targets) for part in parts)) > MAX_OPTIONAL:
        raise InputError(
            field,
            f"has a schema in which {most:,} optional properties may come next, over the limit of {MAX_OPTIONAL:,}. "
            "Require some of them, or group them in nested objects.",
        )
    # Where schemas are intersected, or are the options of an untagged oneOf, closing one changes what the whole means.
    if told_apart and not any(map(_intersects, parts)):
        schema = _closed(schema)
    for part in list(_walk(schema)):
        _rewrite_keywords(part, targets)
    # A caller's own x-guidance could switch off the checks that make a reply valid.
    return {**schema, "x-guidance": _OPTIONS}


def json_type(value: Any) -> str:
    names = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
    return names.get(type(value), "null")


def json_types(schema: Mapping[str, Any], key: str) -> frozenset[str]:
    """Return the JSON types that an object's schema allows for the property `key`.

    The set is empty if the schema does not say, or is malformed.
    """
    targets, types = _targets(schema), set()
    try:
        objects = _options(schema, targets)
        parts = [one.get("properties", {}).get(key, one.get("additionalProperties")) for one in objects]
        parts += [inner for part in parts if isinstance(part, dict) for inner in part.get("allOf", ())]
        for option in (option for option in _options(parts, targets) if isinstance(option, dict)):
            declared = option.get("type", ())
            types |= {declared} if isinstance(declared, str) else set(declared)
            types |= set(map(json_type, [option["const"]] if "const" in option else option.get("enum", ())))
            types |= {"null"} if option.get("nullable") else set()
    except (AttributeError, TypeError):
        return frozenset()
    return frozenset(types | {"integer"} if "number" in types else types)


def _walk(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, list):
        for part in schema:
            yield from _walk(part)
    elif isinstance(schema, dict):
        yield schema
        yield from _walk([schema[key] for key in _PARTS if key in schema])
        yield from _walk([list(schema[key].values()) for key in _NAMED_PARTS if isinstance(schema.get(key), Mapping)])


def _counts_free_keys(schema: Mapping[str, Any]) -> bool:
    """Return whether `minProperties` may need two or more keys that the schema does not list.

    A grammar cannot stop such keys from being equal, and a JSON parser would then count them once.
    """
    least = schema.get("minProperties")
    closed = schema.get("additionalProperties") is False and "patternProperties" not in schema
    return isinstance(least, int | float) and least > len(set(_required(schema))) + 1 and not closed


def _targets(root: Mapping[str, Any]) -> dict[str, Any]:
    """Map the references "#", "#/$defs/..." and "#/definitions/..." to the schemas that they point at."""
    targets = {"#": root}
    for key in ("$defs", "definitions"):
        if isinstance(root.get(key), Mapping):
            targets |= {f"#/{key}/{name}": part for name, part in root[key].items()}
    return targets


def _options(union: Any, targets: Mapping[str, Any]) -> Iterator[Any]:
    """Yield the alternatives that a schema allows, following references and flattening nested unions."""
    waiting, seen = [union], set()
    while waiting:
        one = waiting.pop()
        if isinstance(one, list):
            waiting += one
        elif not isinstance(one, dict) or "properties" in one or _REFERRING.isdisjoint(one):
            yield one
        elif "$ref" not in one:
            waiting.append(one.get("oneOf", one.get("anyOf")))
        elif (name := str(one["$ref"])) not in seen:
            seen.add(name)
            waiting.append(targets.get(name, True))


def _tag(union: Mapping[str, Any], targets: Mapping[str, Any]) -> str | None:
    """Return the property whose fixed values tell a oneOf's options apart, or None if there is none.

    The property need not be required, since pydantic leaves it optional if it has a default.
    """

    def values(objects: list[Any], key: str) -> set[Any]:
        parts = _options([one["properties"][key] for one in objects], targets)
        return {value for part in parts for value in ([part["const"]] if "const" in part else part["enum"])}

    try:
        groups = [list(_options(option, targets)) for option in union["oneOf"]]
        objects = [one for group in groups for one in group]
        if any(one["type"] != "object" or not isinstance(one.get("required", []), list) for one in objects):
            return None
        named = union["discriminator"].get("propertyName") if isinstance(union.get("discriminator"), dict) else None
        required = set(_required(objects[0]))
        keys: list[str] = sorted(objects[0]["properties"], key=lambda key: (key != named, key not in required))
    except (LookupError, TypeError):  # some other shape, valid or not
        return None
    for key in keys:
        with suppress(LookupError, TypeError):
            each = [values(group, key) for group in groups]
            if len(set().union(*each)) == sum(map(len, each)):
                return key
    return None


def _is_number(schema: Any) -> bool:
    return isinstance(schema, dict) and schema.get("type") == "number"


def _most_optional(schema: Mapping[str, Any], targets: Mapping[str, Any]) -> int:
    """Return the most optional properties that may come next at one point of `schema`.

    That is its longest run of optional properties, or the total of those with which its options may start.
    """

    def optional(one: Any) -> list[bool]:
        if not isinstance(one, Mapping) or not isinstance(one.get("properties"), Mapping):
            return []
        required = set(_required(one))
        return [name not in required for name in one["properties"]]

    runs = [sum(run) for _, run in groupby(optional(schema))]
    options = _options([schema.get(key) for key in ("anyOf", "oneOf", "allOf")], targets)
    return max([*runs, sum(sum(takewhile(bool, optional(option))) for option in options)])


def _intersects(schema: Mapping[str, Any]) -> bool:
    if "allOf" in schema or "patternProperties" in schema:
        return True
    return not _REFERRING.isdisjoint(schema) and len((_CONSTRAINING - {"type"}).intersection(schema)) > 1


def _closed(schema: Any) -> Any:
    """Return a copy in which an object that lists its properties allows no others, unless it says that it does.

    Otherwise models invent keys without end.
    """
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
    """Return whether some finite value may satisfy the root schema.

    It is False if every instance would have to contain another without end, which llguidance does not refuse.
    """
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


def _rewrite_keywords(schema: dict[str, Any], targets: Mapping[str, Any]) -> None:
    """Rewrite, in place, keywords from zod and pydantic that llguidance lacks as equivalents that it has.

    llguidance refuses by name any that are left. No subschema is moved, because a $ref may point at it.
    """
    if _only_annotates(schema.get("format")):
        del schema["format"]
    for annotation in ("discriminator", "deprecated"):  # beside these, llguidance cannot follow a recursive $ref
        schema.pop(annotation, None)
    if schema.get("uniqueItems") is False:
        del schema["uniqueItems"]
    if schema.get("pattern") == _ZOD_EMAIL:
        schema["pattern"] = _PLAIN_EMAIL
    if not isinstance(schema.get("allOf", []), list):
        return
    if schema.get("not") == {}:
        del schema["not"]
        schema["allOf"] = [*schema.get("allOf", []), False]
    if "propertyNames" in schema and (keys := _allowed_keys(schema["propertyNames"], targets)) is not None:
        del schema["propertyNames"]
        if keys:
            schema["allOf"] = [*schema.get("allOf", []), keys | {"additionalProperties": False}]


def _is_decimal_text(schema: Any) -> bool:
    """Return whether this is the string form of pydantic's Decimal, whose pattern has look-ahead in some versions."""
    return isinstance(schema, dict) and str(schema.get("pattern")).startswith("^(?!^[-+.]*$)")


def _only_annotates(format: object) -> bool:
    return isinstance(format, str) and format not in _FORMATS


def _allowed_keys(names: Any, targets: Mapping[str, Any]) -> dict[str, Any] | None:
    """Translate the `propertyNames` schema `names` into `properties` or `patternProperties`.

    Return an empty dict if it allows every key, and None if it cannot be translated.
    """
    if isinstance(names, dict) and names.keys() - _ANNOTATIONS == {"$ref"}:
        names = targets.get(str(names["$ref"]))
    if not isinstance(names, dict):
        return {} if names is True else None
    rules = {key: value for key, value in names.items() if key not in _ANNOTATIONS}
    if rules.pop("type", "string") != "string":
        return None
    if _only_annotates(rules.get("format")):
        del rules["format"]
    if not rules:
        return {}
    listed = [rules["const"]] if "const" in rules else rules.get("enum")
    if len(rules) == 1 and isinstance(listed, list):
        return {"properties": {name: True for name in listed if isinstance(name, str)}}
    if len(rules) == 1 and isinstance(rules.get("pattern"), str):
        return {"patternProperties": {rules["pattern"]: True}}
    if rules.keys() <= {"minLength", "maxLength"} and all(type(length) is int for length in rules.values()):
        return {"patternProperties": {rf"^[\s\S]{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$": True}}
    return None
