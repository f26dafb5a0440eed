from typing import Annotated, Literal

from pydantic import Field

from handrail.core.settings.group import OPERATOR_ONLY, Group


class LoadingSettings(Group):
    """Loading"""

    subfolder: str | None = Field(None, description="The folder of the repo that holds the model. Unset: search.")
    base_model: str | None = Field(None, description="An adapter's base: a folder or a Hub id.")
    use_adapter: bool | None = Field(
        None, description="Where full weights lie beside an adapter: serve the adapter on its base, or the weights."
    )
    trust_remote_code: Annotated[bool, OPERATOR_ONLY] = Field(False, description="Run the repo's own Python code.")
    device: Literal["auto", "cpu", "cuda", "mps"] = Field("auto", description="Where the model runs.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field("auto", description="The type computed in.")
    quantize: Literal["auto", "none", "int8", "int4"] = Field("auto", description="Lighter weights, made at load.")
    fallback: bool = Field(True, description="Allow lossy weights, the CPU, or `sequential` when the better way fails.")
