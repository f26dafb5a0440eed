"""`handrail chat`."""

import contextlib
import select
import sys
from typing import TYPE_CHECKING, Any

from handrail.cli.generate import Seed
from handrail.cli.options import Model, with_settings
from handrail.cli.terminal import note, print_reply
from handrail.core.errors import InputError
from handrail.core.prompt import Chat, Message
from handrail.core.request import Request
from handrail.core.sampling import SamplingParams
from handrail.core.settings import HandlerSettings, LimitSettings, ServerSettings
from handrail.protocols.messages import parse_text

if TYPE_CHECKING:
    from handrail.service import Service

_HELP = "/clear starts afresh. Ctrl-C stops an answer. /exit or Ctrl-D leaves."


@with_settings(ServerSettings, HandlerSettings, LimitSettings)
def chat(model: Model, seed: Seed = None, *, settings: dict[str, Any]) -> None:
    """Talk with the model. The oldest turns drop out when the context is full."""
    parameters = SamplingParams.parse({"seed": seed})

    from handrail.assembly import load_service

    with contextlib.closing(load_service(model, {"overflow": "truncate"} | settings)) as service:
        service.prepare(
            [Request(Chat((Message(role="user", content="Hello"),)), field="MODEL")]
        )  # a model with no template fails now
        note(_HELP)
        _converse(service, parameters)


def _converse(service: "Service", parameters: SamplingParams) -> None:
    with contextlib.suppress(ImportError):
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
                answer = print_reply(service, Request(Chat(asked), parameters, field="message"))
                history = (*asked, Message(role="assistant", content=answer))
            except InputError as error:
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
