from typing import Annotated

from pydantic import Field, SecretStr

from handrail.core.settings.group import OPERATOR_ONLY, Group
from handrail.core.validation import Integer, Number, Positive


class ServerSettings(Group):
    """Server"""

    host: Annotated[str, OPERATOR_ONLY] = Field(
        "127.0.0.1", min_length=1, description="The address to listen on. `0.0.0.0` lets other machines in."
    )
    port: Annotated[Integer | None, OPERATOR_ONLY] = Field(
        None, ge=0, le=65535, description="The port; 0 takes a free one. Unset: the hosting platform's, or 8080."
    )
    api_key: Annotated[SecretStr | None, OPERATOR_ONLY] = Field(
        None, min_length=1, description="Callers must send it as a Bearer token, on every route but health."
    )
    tgi_compat: bool = Field(False, description="`POST /` takes raw prompts and answers as TGI does.")
    max_body_bytes: Positive = Field(4_000_000, description="Largest request body.")
    request_timeout: Number = Field(600, gt=0, description="Seconds that a request may take in all.")
    client_timeout: Number = Field(
        30,
        gt=0,
        description="Seconds that a caller may idle, take over its headers, or stall in its body or its reply.",
    )
    drain_timeout: Number = Field(25, ge=0, description="Seconds that running requests get to finish after SIGTERM.")
