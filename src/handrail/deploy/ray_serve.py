"""The server as a Ray Serve application: `serve run handrail.deploy.ray_serve:application model=MODEL`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ray import serve
from starlette.types import ASGIApp

from handrail.core.settings_sources import resolve_settings
from handrail.deploy.ray_data import with_threads
from handrail.handler.opening import load_with_handler
from handrail.server.app import create_app
from handrail.server.logs import configure_logs
from handrail.server.state import ServerState


def application(arguments: Mapping[str, Any]) -> Any:
    """Build the Ray Serve application from `model`, `handler` and any settings in `arguments`.

    Its deployment is named Handrail, by which a Serve config can adjust it.
    """
    given = dict(arguments)
    model, handler = str(given.pop("model", "")), given.pop("handler", None)
    settings = resolve_settings(given)  # a bad setting fails the deploy, rather than each replica in turn
    deployment = serve.deployment(serve.ingress()(Replica)).options(
        name="Handrail",
        # Ray's own default of 5 would starve the batch. Beyond this, requests wait in Ray, free to go to any replica.
        max_ongoing_requests=2 * settings.max_batch_size,
        max_queued_requests=settings.max_queue,
        graceful_shutdown_timeout_s=settings.drain_timeout,
        health_check_period_s=5,
    )
    return deployment.bind(model, given, Path(handler) if handler else None)


class Replica:
    """One copy of the server. Ray sends it no request until it has loaded, and replaces it if `check_health` raises."""

    def __init__(self, model: str, settings: Mapping[str, Any], handler: Path | None = None) -> None:
        configure_logs(resolve_settings(settings).log_format, model)
        self._state = ServerState.from_service(load_with_handler(model, with_threads(settings), handler))

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return create_app(self._state)

    async def check_health(self) -> None:
        self._state.check_health()
