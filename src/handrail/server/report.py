"""Records a finished HTTP request in the log and in the metrics."""

import logging

from handrail.core.json_values import Json
from handrail.protocols.base import ErrorInfo
from handrail.server.context import RequestContext
from handrail.server.logs import log_request, safe_field
from handrail.server.version_metrics import Outcome

# The log level for each error type. Any other type is a refused request, which is logged as a warning.
_LEVELS = {"cancelled": logging.INFO, "generation": logging.ERROR, "internal": logging.ERROR}


def report_request(context: RequestContext, method: str, route: str, path: str | None = None) -> None:
    """Log and count a request that has ended. An error's message is not logged, as it may quote the caller's text.

    `route` labels the metrics. The log shows `path` instead, if it is given.
    """
    error, outputs = context.error, context.outputs
    status = error.status if error else context.status or 0
    fields: Json = {"id": context.id, "status": status}
    level, code = logging.INFO, ""
    reasons = [str(output.finish_reason) for output in outputs]
    if error:
        code = error.code or ("invalid_value" if error.param else error.error_type)
        fields |= {"error": error.error_type, "code": code}
        fields |= {"field": safe_field(error.param)} if error.param else {}
        level = _LEVELS.get(error.error_type, logging.WARNING)
        reasons += ["cancelled" if error.error_type == "cancelled" else "error"] * (
            context.num_submitted - len(outputs)
        )
    if outputs:
        fields |= {
            "prompt_tokens": sum(output.num_prompt_tokens for output in outputs),
            "cached_tokens": sum(output.num_cached_tokens for output in outputs),
            "generated_tokens": sum(len(output.tokens) for output in outputs),
            "queue_ms": round(min(output.timing.started for output in outputs) * 1000),
            "first_token_ms": round(min(output.timing.first_token for output in outputs) * 1000),
        }
    fields |= {"finish_reason": "/".join(sorted(set(reasons)))} if reasons else {}
    context.state.metrics.count_route(route, status, code, reasons, context.elapsed)
    model = context.state.model
    if context.identity:
        context.state.metrics.count_model(context.identity.name, outputs)
    if context.generates and (versions := context.choice.identities):
        model = (context.identity or versions[0]).name
        fields |= {"digest": "/".join(each.digest[:12] for each in versions)}
        for version in versions:
            own = (each for each in outputs if (each.model, each.fingerprint) == (version.name, version.fingerprint))
            tokens = sum(len(output.tokens) for output in own)
            context.state.metrics.versions.count_request(version, _outcome(error), tokens, context.elapsed)
    log_request(level, model, method, path or route, fields | {"total_ms": round(context.elapsed * 1000)})


def _outcome(error: ErrorInfo | None) -> Outcome:
    if error is None:
        return "answered"
    if error.error_type == "cancelled":
        return "cancelled"
    return "refused" if error.error_type in ("validation", "overloaded") else "failed"
