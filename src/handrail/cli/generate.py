"""`handrail generate` and `handrail chat`: replies on a terminal."""

import re
import select
import sys
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import typer

from handrail.cli.options import AdapterId, Handler, Images, Model, label_scores, note, read_images, with_settings
from handrail.core.errors import EngineError, InputError
from handrail.core.output import RequestOutput, join_outputs
from handrail.core.prompt import Chat, Image, Message, Text
from handrail.core.request import Request
from handrail.core.sampling import SamplingParams
from handrail.core.settings import HandlerSettings, LimitSettings, ServerSettings
from handrail.handler.file import load_with_handler
from handrail.protocols.base import parse_text
from handrail.protocols.handler import reply_text, to_payload
from handrail.protocols.images import with_images

if TYPE_CHECKING:
    from handrail.service.local import Service

Seed = Annotated[int | None, typer.Option(metavar="N", help="Makes sampling repeatable.", show_default=False)]

_HELP = "/image FILE adds an image. /clear starts afresh. Ctrl-C stops an answer. /exit or Ctrl-D leaves."
# A terminal would obey these.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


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
        _print_reply(service, request)


@with_settings(ServerSettings, HandlerSettings, LimitSettings)
def chat(
    model: Model,
    image: Images = None,
    adapter_id: AdapterId = None,
    seed: Seed = None,
    handler: Handler = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Talk with the model. The oldest turns drop out when the context is full.

    \b
    Example:
      handrail chat ./my-model --system-prompt "Answer briefly."
    """
    params, images = SamplingParams.parse({"seed": seed}), read_images(image)
    hello = Chat((with_images(Message(role="user", content="Hello"), images),))
    request = Request(hello, params, split_reasoning=True, field="message", adapter_id=adapter_id)
    with closing(load_with_handler(model, {"overflow": "truncate"} | settings, handler)) as service:
        if not (handler or service.settings.prompt_template):  # what would fail at every turn fails now
            service.prepare([replace(request, field="MODEL")])
        note(_HELP)
        _converse(service, request, images)


def _converse(service: "Service", request: Request, images: tuple[Image, ...]) -> None:
    """Each turn is `request` with another prompt. `images` go with the next message."""
    with suppress(ImportError):
        import readline  # noqa: F401  (gives input() editing and history)

    history: tuple[Message, ...] = ()
    while (line := _read_message()) != "/exit":
        command, _, file = line.partition(" ")
        try:
            if line == "/clear":
                history, images = (), ()
            elif line in ("/help", "/image"):
                note(_HELP)
            elif command == "/image":  # a terminal puts a dropped file in quotes
                images += read_images([Path(file.strip(" '\""))])
            elif line:
                asked, images = with_images(Message(role="user", content=parse_text(line, "message")), images), ()
                reply = _print_reply(service, replace(request, prompt=Chat((*history, asked))))
                answer = Message(role="assistant", content=reply.text)
                history = (
                    *history,
                    asked,
                    answer | {"reasoning_content": reply.reasoning} if reply.reasoning else answer,
                )
        except (InputError, EngineError) as error:
            service.check_health()
            note(str(error))
        except KeyboardInterrupt:
            note("Stopped. That turn is forgotten.")


def _read_message() -> str:
    try:
        lines = [input("> " if sys.stdin.isatty() else "")]
        while _pasting():
            lines.append(input())
        return "\n".join(lines).strip()
    except EOFError:
        return "/exit"
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
        print()
        return "/help"


def _pasting() -> bool:
    """Whether more has reached the terminal sooner than anybody types."""
    return sys.platform != "win32" and sys.stdin.isatty() and bool(select.select([sys.stdin], [], [], 0.02)[0])


def _print_reply(service: "Service", request: Request) -> RequestOutput:
    """Print a reply as it is made, and return it. A thought that is split off goes to standard error."""
    if service.custom:
        text = reply_text(service.custom(to_payload(request)))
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
    return _CONTROL_CHARACTERS.sub("", text) if stream.isatty() else text
