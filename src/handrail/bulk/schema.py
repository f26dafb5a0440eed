"""A pydantic class or a JSON Schema that replies must follow, and the parsing of those replies."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, PydanticUserError, ValidationError

from handrail.core.errors import InputError
from handrail.core.json_values import Json, without_fence
from handrail.core.validation import brief


class ReplySchema:
    """Holds the JSON Schema for what a caller gave as `schema`. Raises InputError if that is of no use."""

    def __init__(self, schema: object) -> None:
        self._class: type[BaseModel] | None = None
        if isinstance(schema, Mapping):
            self.json_schema: Json = dict(schema)
        elif isinstance(schema, type) and issubclass(schema, BaseModel):
            try:
                self._class, self.json_schema = schema, schema.model_json_schema()
            except PydanticUserError as error:
                raise InputError("schema", f"{schema.__name__} has no JSON Schema. {error.message}") from None
        else:
            raise InputError("schema", f"should be a pydantic model's class or a JSON Schema; got {brief(schema)}.")

    def parse(self, text: str, cut_off: bool) -> Any:
        """Return a reply as an instance of the class, or as JSON's own types. Raise ValueError if it does not fit."""
        text = without_fence(text)
        try:
            value = json.loads(text)
        except (ValueError, RecursionError) as error:
            if cut_off:
                raise ValueError("The reply was cut off before its JSON was complete. Raise max_new_tokens.") from None
            raise ValueError(f"The reply is not JSON: {error}.") from None
        if self._class is None:
            return value
        try:
            return self._class.model_validate_json(text)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, each['loc'])) or 'reply'}: {each['msg']}" for each in error.errors())
            raise ValueError(f"The reply is no valid {self._class.__name__}. {'; '.join(problems)}") from None
        except Exception as error:  # pydantic lets a validator's other exceptions through
            raise ValueError(f"A validator of {self._class.__name__} failed with {error!r}.") from None
