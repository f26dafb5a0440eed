"""What every group of settings has in common."""

from pydantic import BaseModel, ConfigDict

# Annotates a setting that grants trust, or holds a key or an address: a repo's own file may not set it.
OPERATOR_ONLY = "operator only"


class Group(BaseModel):
    """A field's description is its help text and its row in docs/settings.md."""

    model_config = ConfigDict(frozen=True, extra="forbid")
