"""`handrail generate`."""

import sys
from contextlib import closing
from typing import Annotated, Any

import typer

from handrail.cli.options import Model, with_settings
from handrail.cli.terminal import print_reply
from handrail.core.request import Request
from handrail.core.sampling import SamplingParams
from handrail.core.settings import HandlerSettings, LimitSettings, ServerSettings
from handrail.protocols.handler import parse_prompt

Seed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.", show_default=False)]


@with_settings(ServerSettings, HandlerSettings, LimitSettings)
def generate(
    model: Model,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The question, or - to read standard input.")],
    seed: Seed = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Stream the answer to one prompt."""
    query = Request(
        parse_prompt(sys.stdin.read() if prompt == "-" else prompt, "PROMPT"),
        SamplingParams.parse({"seed": seed}),
        field="PROMPT",
    )

    from handrail.assembly import load_service

    with closing(load_service(model, settings)) as service:
        print_reply(service, query)
