"""The routes that describe the server."""

from importlib.resources import files

from handrail.core.version import VERSION
from handrail.server import metrics as prometheus
from handrail.server.endpoint import check_key
from handrail.server.failures import UnauthorizedError
from handrail.server.visit import Visit
from handrail.server.wire import encode

_PAGE_HEADERS = {
    "content-type": "text/html; charset=utf-8",
    "content-security-policy": "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
}


async def health(visit: Visit) -> None:
    visit.gateway.check_health()
    await visit.reply(b"")


async def info(visit: Visit) -> None:
    service, settings = visit.gateway.service, visit.gateway.settings
    facts = {
        "model_id": service.name,
        "model_sha": service.revision,
        "model_pipeline_tag": "text-generation",
        "max_concurrent_requests": settings.max_batch_size + settings.max_queue,
        "max_best_of": settings.max_best_of,
        "max_stop_sequences": settings.max_stop_sequences,
        "max_input_tokens": service.max_input_tokens,
        "max_total_tokens": service.context_length,
        "max_client_batch_size": settings.max_inputs,
        "validation_workers": visit.gateway.workers["small"],
        "router": "handrail",
        "version": VERSION,
        "sha": None,
        "docker_label": None,
        "plan": dict(service.plan),
    }
    await visit.reply(encode(facts))


async def models(visit: Visit) -> None:
    await visit.reply(encode({"object": "list", "data": [_model(visit)]}))


async def model(visit: Visit) -> None:
    await visit.reply(encode(_model(visit)))


async def metrics(visit: Visit) -> None:
    service = visit.gateway.loaded
    text = visit.gateway.metrics.render(service.engine if service else None)
    await visit.reply(text, headers={"content-type": prometheus.MEDIA_TYPE})


async def playground(visit: Visit) -> None:
    """A browser cannot send a key with a link, so the refusal is the page itself, which holds nothing and asks."""
    page = files(__package__).joinpath("playground.html").read_bytes()
    try:
        check_key(visit)
    except UnauthorizedError:
        await visit.reply(page, 401, _PAGE_HEADERS | {"www-authenticate": "Bearer"})
    else:
        await visit.reply(page, headers=_PAGE_HEADERS)


def _model(visit: Visit) -> dict[str, object]:
    service = visit.gateway.service
    return {
        "id": service.name,
        "object": "model",
        "created": visit.gateway.started,
        "owned_by": "handrail",
        "max_model_len": service.context_length,
    }
