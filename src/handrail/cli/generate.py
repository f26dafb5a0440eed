"""`handrail generate` and `handrail chat`: replies on a terminal."""

import re
import select
import sys
from contextlib import closing, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from handrail.cli.options import Handler, Model, note, with_settings
from handrail.core.errors import EngineError, InputError
from handrail.core.output import join_outputs
from handrail.core.prompt import Chat, Message, Text
from handrail.core.request import Request
from handrail.core.sampling import SamplingParams
from handrail.core.settings import HandlerSettings, LimitSettings, ServerSettings
from handrail.handler_file import load_with_handler
from handrail.protocols.base import parse_text
from handrail.protocols.handler import parse_prompt, reply_text

if TYPE_CHECKING:
    from handrail.service import Service

Seed = Annotated[int | None, typer.Option(metavar="N", help="Makes sampling repeatable.", show_default=False)]

_HELP = "/clear starts afresh. Ctrl-C stops an answer. /exit or Ctrl-D leaves."
# A terminal would obey these.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@with_settings(ServerSettings, HandlerSettings, LimitSettings)
def generate(
    model: Model,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The question, or - to read standard input.")],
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
    request = Request(
        parse_prompt(sys.stdin.read() if prompt == "-" else prompt, "PROMPT"),
        SamplingParams.parse({"seed": seed}),
        field="PROMPT",
    )
    with closing(load_with_handler(model, settings, handler)) as service:
        _print_reply(service, request)


@with_settings(ServerSettings, HandlerSettings, LimitSettings)
def chat(model: Model, seed: Seed = None, handler: Handler = None, *, settings: dict[str, Any]) -> None:
    """Talk with the model. The oldest turns drop out when the context is full.

    \b
    Example:
      handrail chat ./my-model --system-prompt "Answer briefly."
    """
    params = SamplingParams.parse({"seed": seed})
    with closing(load_with_handler(model, {"overflow": "truncate"} | settings, handler)) as service:
        if not (handler or service.settings.prompt_template):  # a model with no template fails now
            service.prepare([Request(Chat((Message(role="user", content="Hello"),)), field="MODEL")])
        note(_HELP)
        _converse(service, params)


def _converse(service: "Service", params: SamplingParams) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives input() editing and history)

    history: tuple[Message, ...] = ()
    while (line := _read_message()) != "/exit":
        if line == "/clear":
            history = ()
        elif line == "/help":
            note(_HELP)
        elif line:
            try:
                asked = (*history, Message(role="user", content=parse_text(line, "message")))
                answer = _print_reply(service, Request(Chat(asked), params, field="message"))
                history = (*asked, Message(role="assistant", content=answer))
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


def _print_reply(service: "Service", request: Request) -> str:
    """Print a reply as it is made, and return it."""
    if service.custom:
        text = reply_text(service.custom(_payload(request)))
        print(_printable(text))
        return text
    parts = []
    with closing(service.outputs(service.prepare([replace(request, stream=True)]))) as outputs:
        try:
            for output in outputs:
                parts.append(output)
                print(_printable(output.text), end="", flush=True)
        finally:
            print(flush=True)
    reply = join_outputs(parts)
    if reply.finish_reason == "length":
        note(f"Cut off at token {len(reply.tokens)}, by --max-new-tokens or the model's context.")
    return reply.text


def _payload(request: Request) -> dict[str, Any]:
    """A first question goes as a string, which is what most handlers take."""
    prompt = request.prompt
    assert isinstance(prompt, Text | Chat)
    if isinstance(prompt, Text):
        return {"inputs": prompt.text, "parameters": request.params.given}
    inputs = list(prompt.messages) if len(prompt.messages) > 1 else prompt.messages[0]["content"]
    return {"inputs": inputs, "parameters": request.params.given}


def _printable(text: str) -> str:
    return _CONTROL_CHARACTERS.sub("", text) if sys.stdout.isatty() else text
