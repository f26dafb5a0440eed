"""`handrail chat`: a conversation on a terminal."""

import select
import sys
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from handrail.cli.generate import Seed, print_reply
from handrail.cli.options import AdapterId, Handler, Images, Model, note, read_images, with_settings
from handrail.core.errors import EngineError, InputError
from handrail.core.prompt import Chat, Image, Message
from handrail.core.request import Request
from handrail.core.sampling import SamplingParams
from handrail.core.settings import HandlerSettings, LimitSettings, ServerSettings
from handrail.handler.opening import load_with_handler
from handrail.protocols.base import parse_text
from handrail.protocols.images import with_images

if TYPE_CHECKING:
    from handrail.service.interface import Service


_HELP = "/image FILE adds an image. /clear starts afresh. Ctrl-C stops an answer. /exit or Ctrl-D leaves."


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
        if not (handler or service.find_version(adapter_id).settings.prompt_template):
            # Fail now on anything that would fail at every turn.
            service.prepare([replace(request, field="MODEL")])
        note(_HELP)
        _converse(service, request, images)


def _converse(service: "Service", request: Request, images: tuple[Image, ...]) -> None:
    """Read messages and print replies until the user leaves.

    Each turn sends `request` with the chat so far as its prompt. `images` go with the first message.
    """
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
                reply = print_reply(service, replace(request, prompt=Chat((*history, asked))))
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
    """Return whether more input arrives within 20 ms, which means that the user is pasting several lines."""
    return sys.platform != "win32" and sys.stdin.isatty() and bool(select.select([sys.stdin], [], [], 0.02)[0])
