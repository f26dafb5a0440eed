"""Keywords that zod and pydantic write and llguidance lacks, said again in those that it has.

What cannot be said so is left in place, for llguidance to refuse by name.
"""

from collections.abc import Mapping
from typing import Any

_FORMATS = ("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_ANNOTATIONS = frozenset({"title", "description", "default", "examples", "deprecated", "$comment"})
# The pattern for an email address in some versions of zod, and one that matches the same without look-ahead.
_EMAIL_END = r"[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
_ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)" + _EMAIL_END
_PLAIN_EMAIL = r"^([A-Za-z0-9_'+\-]+\.)*[A-Za-z0-9_'+\-]*" + _EMAIL_END


def respell(schema: dict[str, Any], targets: Mapping[str, Any]) -> None:
    """In place, and with the same meaning. Its parts stay where they are, as a $ref may point at them."""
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
    if "propertyNames" in schema and (keys := _keys(schema["propertyNames"], targets)) is not None:
        del schema["propertyNames"]
        if keys:
            schema["allOf"] = [*schema.get("allOf", []), keys | {"additionalProperties": False}]


def is_decimal_text(schema: Any) -> bool:
    """pydantic's Decimal is a number or this, a string whose pattern has look-ahead in some versions."""
    return isinstance(schema, dict) and str(schema.get("pattern")).startswith("^(?!^[-+.]*$)")


def _only_annotates(format: object) -> bool:
    return isinstance(format, str) and format not in _FORMATS


def _keys(names: Any, targets: Mapping[str, Any]) -> dict[str, Any] | None:
    """The keyword that lists the keys which `names` allows. Empty if it allows all, and None if there is none."""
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
