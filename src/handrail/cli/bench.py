"""`handrail bench`: the model's speed and memory on this machine."""

import json
from typing import Annotated, Any

import typer

from handrail.cli.options import Model, with_settings
from handrail.core.settings import (
    GenerationSettings,
    HandlerSettings,
    LimitSettings,
    PromptSettings,
    ServerSettings,
)


@with_settings(ServerSettings, HandlerSettings, LimitSettings, PromptSettings, GenerationSettings)
def bench(
    model: Model,
    rounds: Annotated[
        int, typer.Option(metavar="N", min=1, help="Times to run each short workload. The median is shown.")
    ] = 3,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    *,
    settings: dict[str, Any],
) -> None:
    """Measure the model's speed and memory on this machine.

    Speculation and the prefix cache are off. With --draft-model, its gain on prose is measured last.

    \b
    Example:
      handrail bench ./my-model --quantize int8
    """
    from handrail.bench.local import Figure, measure

    figures = {}

    def show(figure: Figure) -> None:
        figures[figure.name] = {"value": figure.value, "unit": figure.unit}
        if not as_json:
            value = "  does not fit the limits" if figure.value is None else f"{figure.value:10,.1f} {figure.unit}"
            print(f"{figure.title:34}{value}", flush=True)

    about = measure(model, settings, rounds, show)
    summary = "{model}: {plan}; runner {runner}, {threads} threads".format(**about)
    print(json.dumps(about | {"figures": figures}, indent=2) if as_json else summary)
