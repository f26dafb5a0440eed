"""`handrail serve`."""

import os
from typing import TYPE_CHECKING, Annotated, Any

import typer

from handrail.cli.options import with_settings
from handrail.core.settings import SettingsSources

if TYPE_CHECKING:
    from handrail.service import Service

_HELP = "A folder or a Hub id. Left out: HF_MODEL_DIR, HF_MODEL_ID, or the hosting platform's mount."


@with_settings()
def serve(
    model: Annotated[str, typer.Argument(metavar="[MODEL]", help=_HELP, show_default=False)] = "",
    *,
    settings: dict[str, Any],
) -> None:
    """Serve over HTTP: the handler, OpenAI's and TGI's protocols, and a playground."""
    from handrail.server import hosts, process

    path = hosts.choose_model(model, os.environ)

    def load() -> "Service":
        from handrail.assembly import load_service  # imports torch, so the port opens first

        return load_service(path, settings)

    process.serve(SettingsSources(settings, warn=False).resolve(), load)
