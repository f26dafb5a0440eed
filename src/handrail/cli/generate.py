"""`handrail generate`: one reply on a terminal."""

import sys
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import typer

from handrail.cli.options import AdapterId, Handler, Images, Model, label_scores, note, read_images, with_settings
from handrail.core.errors import InputError
from handrail.core.output import RequestOutput, join_outputs
from handrail.core.prompt import Text
from handrail.core.request import Request
from handrail.core.sampling import SamplingParams
from handrail.core.settings import HandlerSettings, LimitSettings, ServerSettings
from handrail.core.terminal import without_control_codes
from handrail.handler.opening import load_with_handler
from handrail.protocols.base import parse_text
from handrail.protocols.handler import reply_text, to_payload

if TYPE_CHECKING:
    from handrail.service.interface import Service


Seed = Annotated[int | None, typer.Option(metavar="N", help="Makes sampling repeatable.", show_default=False)]


@with_settings(ServerSettings, HandlerSettings, LimitSettings)
def generate(
    model: Model,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The question, or - to read standard input.")],
    image: Images = None,
    adapter_id: AdapterId = None,
    seed: Seed = None,
    handler: Handler = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Stream the answer to one prompt.

    \b
    Example:
      handrail generate ./my-model "What is the capital of France?"
    """
    text, images = parse_text(sys.stdin.read() if prompt == "-" else prompt, "PROMPT"), read_images(image)
    if not (text.strip() or images):
        raise InputError("PROMPT", "is empty. Send some text.")
    params = SamplingParams.parse({"seed": seed})
    request = Request(Text(text, images=images), params, field="PROMPT", adapter_id=adapter_id)
    with closing(load_with_handler(model, settings, handler)) as service:
        print_reply(service, request)


def print_reply(service: "Service", request: Request) -> RequestOutput:
    """Print a reply as it is made, and return it. A thought that is split off goes to standard error."""
    if service.custom:
        text = reply_text(service.custom.run(to_payload(request)))
        print(_printable(text, sys.stdout))
        return RequestOutput(text=text)
    parts, thinking = [], False
    with closing(service.outputs(service.prepare([replace(request, stream=True)]))) as outputs:
        try:
            for output in outputs:
                parts.append(output)
                if output.reasoning:
                    thinking = True
                    note(_printable(output.reasoning, sys.stderr), end="")
                if thinking and output.text:
                    thinking = False
                    note("")
                print(_printable(output.text, sys.stdout), end="", flush=True)
        finally:
            print(flush=True)
    reply = join_outputs(parts)
    if reply.labels:
        note(_printable(label_scores(reply.labels), sys.stderr))
    elif reply.finish_reason == "length":
        note(f"Cut off at token {len(reply.tokens)}, by --max-new-tokens or the model's context.")
    return reply


def _printable(text: str, stream: TextIO) -> str:
    return without_control_codes(text) if stream.isatty() else text
