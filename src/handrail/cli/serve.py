"""`handrail serve`: the model over HTTP."""

import logging
import os
from typing import TYPE_CHECKING, Annotated, Any

import typer

from handrail.cli.options import Handler, with_settings
from handrail.core.errors import HandrailError
from handrail.core.settings_sources import SettingsSources
from handrail.handler.opening import load_with_handler

if TYPE_CHECKING:
    from handrail.service.interface import Service


_HELP = "A folder or a Hub id. Left out: HF_MODEL_DIR, HF_MODEL_ID, or the hosting platform's mount."

logger = logging.getLogger(__name__)


@with_settings()
def serve(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=_HELP, show_default=False)] = "",
    handler: Handler = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Serve over HTTP.

    It has the handler's, OpenAI's, Anthropic's and TGI's protocols, and a playground. With HANDRAIL_ADMIN_KEY
    set, `handrail load` can replace its adapter while it runs. With --capture-dir, it records requests and replies.

    \b
    Example:
      handrail serve ./my-model --port 8080
    """
    from handrail.server import hosts, logs, process

    path, resolved = hosts.choose_model(model, os.environ), SettingsSources(settings, warn=False).resolve()
    name = path or os.environ.get("HF_MODEL_DIR") or os.environ["HF_MODEL_ID"]
    formatter = logs.configure_logs(resolved.log_format, name)
    logs.include_libraries()

    def load() -> "Service":
        service = load_with_handler(path, settings, handler)  # may import torch, so the port opens first
        formatter.model = service.info.name
        return service

    try:
        process.serve(resolved, load, name)
    except HandrailError as error:
        if resolved.log_format != "json":
            raise
        logger.error("%s", error)  # whatever collects the log reads only JSON
        raise typer.Exit(1) from None
