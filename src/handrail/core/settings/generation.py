"""The sampling params that are also settings."""

from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, create_model

from handrail.core.sampling import SamplingParams
from handrail.core.settings.group import Group

_PARAMS = {name: field for name, field in SamplingParams.model_fields.items() if field.description}

if TYPE_CHECKING:
    _OptionalParams = Group
else:
    _OptionalParams = create_model(
        "OptionalParams",
        __base__=Group,
        **{
            name: (Annotated[field.annotation | None, *field.metadata, Field(description=field.description)], None)
            for name, field in _PARAMS.items()
        },
    )


class GenerationSettings(_OptionalParams):
    """Generation"""

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """Those that are set."""
        return {name: value for name in _PARAMS if (value := getattr(self, name)) is not None}
