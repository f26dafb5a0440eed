"""The one place that picks implementations: from a path and settings to a running service."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from handrail.core.errors import HandrailError, LoadError
from handrail.core.runner import Runner
from handrail.loading import faults
from handrail.loading.checkpoint import Checkpoint, open_checkpoint
from handrail.loading.hardware import Hardware, this_machine
from handrail.loading.needs import needs_of
from handrail.loading.plan import Plan, Quantize, Rung
from handrail.loading.planner import make_plan
from handrail.service import Service

logger = logging.getLogger(__name__)


def load_service(path: str, arguments: Mapping[str, Any]) -> Service:
    checkpoint = open_checkpoint(path, arguments, download=False)
    if not checkpoint.weights.downloaded:
        plan_for(checkpoint)  # a model that cannot fit is refused before its gigabytes are fetched
        checkpoint = open_checkpoint(path, arguments)
    for note in checkpoint.notes:
        logger.info("%s", note)
    return start(checkpoint, plan_for(checkpoint))


def machine_for(checkpoint: Checkpoint) -> Hardware:
    return this_machine(look_for_gpus=checkpoint.settings.device in ("auto", "cuda"))


def plan_for(checkpoint: Checkpoint, hardware: Hardware | None = None) -> Plan:
    from handrail.runners.fused.support import decline_reason, weight_bytes

    formats: tuple[Quantize, ...] = ("none", "int8", "int4")
    wanted = checkpoint.settings.runner in ("auto", "fused")
    declines = decline_reason(checkpoint) if wanted else None
    sizes: dict[str, int] = {each: weight_bytes(checkpoint, each) for each in formats if wanted and not declines}
    return make_plan(needs_of(checkpoint, sizes, declines), hardware or machine_for(checkpoint), checkpoint.settings)


def start(checkpoint: Checkpoint, plan: Plan) -> Service:
    """Take the best rung. Step down when memory really runs out, and stop at any fault that no rung can cure."""
    for note in plan.notes:
        logger.info("%s", note)
    passed_over = [f"{rung}: {rung.obstacle}." for rung in plan.above(plan.rungs[0])]
    rungs = list(plan.rungs)
    while rungs:
        rung = rungs.pop(0)
        _announce(checkpoint, rung, passed_over)
        try:
            return _serve(checkpoint, rung, passed_over)
        except Exception as error:
            if faults.is_out_of_memory(error):
                passed_over.append(f"{rung}: ran out of memory ({_first_line(error)}).")
                # A rung that needs as much of the same memory would fail too.
                rungs = [
                    r for r in rungs if (r.device, r.gpus) != (rung.device, rung.gpus) or r.need_bytes < rung.need_bytes
                ]
            elif rung.attention == "flash_attention_2" and faults.is_flash_attention(error):
                passed_over.append(f"{rung}: failed ({_first_line(error)}).")
                rungs = [_without_flash(each, checkpoint) for each in (rung, *rungs)]
            elif isinstance(error, HandrailError):
                raise
            else:
                raise LoadError(f"{checkpoint.name} failed to load as {rung}. {_first_line(error)}") from error
        logger.warning("%s", passed_over[-1])
        faults.free_memory()
    barred = [f"{rung}: {rung.obstacle}." for rung in plan.ladder[len(plan.above(plan.rungs[0])) :] if rung.obstacle]
    lines = "".join(f"\n  {line}" for line in (*passed_over, *barred))
    raise LoadError(f"Memory ran out on every way to load the model:{lines}\nUse a machine with more memory.")


def _serve(checkpoint: Checkpoint, rung: Rung, passed_over: list[str]) -> Service:
    runner = _runner(checkpoint, rung)
    description = rung.as_json() | {"runner": runner.capabilities.name, "passed_over": list(passed_over)}
    service = Service(checkpoint, runner, description)
    logger.info("Ready, on the runner %s.", runner.capabilities.name)
    return service


def _runner(checkpoint: Checkpoint, rung: Rung) -> Runner:
    # Each side's imports take seconds that the other need not pay.
    if rung.fused:
        from handrail.runners.fused.runner import FusedRunner

        return FusedRunner(checkpoint, rung.quantize)

    from handrail.runners.stock import stock_runner

    return stock_runner(stock_model(checkpoint, rung), checkpoint)


def stock_model(checkpoint: Checkpoint, rung: Rung) -> Any:
    from handrail.loading.stock_model import load_model

    trusted = checkpoint.settings.trust_remote_code
    model = load_model(checkpoint.config, checkpoint.weights, checkpoint.layout, trusted, rung, checkpoint.name)
    if checkpoint.adapter is None:
        return model

    from handrail.loading.peft_model import with_adapter

    return with_adapter(model, checkpoint.adapter)


def _announce(checkpoint: Checkpoint, rung: Rung, passed_over: list[str]) -> None:
    logger.info("Loading %s: %s (%s).", checkpoint.name, rung, rung.memory)
    lines = "".join(f"\n  {line}" for line in passed_over)
    if rung.costs:
        logger.warning(
            "FALLBACK: the model is loaded as %s. That %s. Set fallback = false to stop instead. Passed over:%s",
            rung,
            ", and ".join(rung.costs),
            lines,
        )
    elif passed_over:
        logger.info("Passed over:%s", lines)


def _without_flash(rung: Rung, checkpoint: Checkpoint) -> Rung:
    if rung.attention != "flash_attention_2":
        return rung
    return replace(rung, attention=needs_of(checkpoint, {}, None).attention[1])


def _first_line(error: Exception) -> str:
    first = str(error).strip().partition("\n")[0][:300]
    return first if isinstance(error, HandrailError) else f"{type(error).__name__}: {first}"
