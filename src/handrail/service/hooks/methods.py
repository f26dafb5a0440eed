"""The methods that a subclass of EndpointHandler overrides, and how their failures reach the caller and the log."""

import inspect
import logging
import threading
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, get_args

from handrail.core.cancellation import Cancelled
from handrail.core.errors import HandrailError, HookError, InputError, LoadError
from handrail.core.json_values import Json
from handrail.core.output import ReplyPart
from handrail.core.validation import brief
from handrail.protocols.hook_request import HookRequest

_REQUEST_HOOKS = ("preprocess", "postprocess", "postprocess_stream")
HOOKS = (*_REQUEST_HOOKS, "redact_capture")
CUSTOM_CALL_WARNING = (
    "The handler has a __call__ of its own, so /v1, /generate and the other routes that would skip it are closed. "
    "Move its code into preprocess and postprocess, which run on every route, or list routes in its open_routes."
)
# Errors whose messages name only attributes and types. Other errors' messages may quote a prompt or a reply.
_SAFE_TO_LOG = (AttributeError, ImportError, NameError, TypeError)

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Hooks:
    """Methods of a subclass of EndpointHandler, or None for those that it does not define."""

    close: Callable[[], None]
    custom: Callable[[Any], Any] | None = None  # its `__call__`
    preprocess: Callable[[HookRequest], HookRequest | None] | None = None
    postprocess: Callable[[HookRequest, str], Any] | None = None
    postprocess_stream: Callable[[HookRequest, Iterator[str]], Iterable[str]] | None = None
    redact_capture: Callable[[Json], Json | None] | None = None
    unfiltered: frozenset[str] = frozenset()
    open_routes: tuple[str, ...] = ()

    @property
    def filters_replies(self) -> bool:
        return bool(self.postprocess or self.postprocess_stream)

    @property
    def names(self) -> frozenset[str]:
        """The names of the hooks that are defined and that see requests. `__call__` is no hook."""
        return frozenset(name for name in _REQUEST_HOOKS if getattr(self, name))

    @property
    def is_empty(self) -> bool:
        return not (self.custom or self.preprocess or self.filters_replies or self.redact_capture)


def find_hooks(handler: Any, base: type) -> Hooks:
    """Return the hooks that `handler` overrides in the class `base`. Raise LoadError if one cannot be used."""
    methods = {}
    for name in HOOKS:
        method, original = getattr(handler, name), getattr(base, name)
        if getattr(method, "__func__", None) is not original:
            _check_signature(name, method, original)
            methods[name] = method
    unfiltered, routes = _names(handler, "unfiltered"), _names(handler, "open_routes")
    if unknown := [name for name in unfiltered if name not in get_args(ReplyPart)]:
        raise LoadError(f"The handler's unfiltered has {brief(unknown[0])}. It takes {', '.join(get_args(ReplyPart))}.")
    if unknown := [route for route in routes if not route.startswith(("/", "*"))]:
        raise LoadError(f"The handler's open_routes has {brief(unknown[0])}. It takes paths, such as /v1/*.")
    custom = None if type(handler).__call__ is base.__call__ else handler
    return Hooks(handler.close, custom, unfiltered=frozenset(unfiltered), open_routes=routes, **methods)


def _check_signature(name: str, method: Any, original: Any) -> None:
    if inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(method):
        raise LoadError(f"The handler's {name} is async, and hooks run on threads. Define it with a plain def.")
    arguments = list(inspect.signature(original).parameters)[1:]
    try:
        inspect.signature(method).bind(*arguments)
    except TypeError:
        raise LoadError(
            f"The handler's {name} is a hook, and should take (self, {', '.join(arguments)}). "
            "If it is a helper of your own, rename it."
        ) from None


def _names(handler: Any, attribute: str) -> tuple[str, ...]:
    names = getattr(handler, attribute)
    if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
        raise LoadError(f"The handler's {attribute} should be a list of strings; got {brief(names)}.")
    return (names,) if isinstance(names, str) else tuple(names)


@contextmanager
def hook_errors(name: str, field: str = "", has_reply: Callable[[], bool] = lambda: True) -> Iterator[None]:
    """Turn whatever the hook `name` raises into the failure of only its own request.

    A hook refuses the input in `field` by raising ValueError, which becomes an InputError. Once `has_reply` is true, it
    becomes a HookError instead: it is not the caller's fault, and its message may quote text that the hook was to hide.
    """
    try:
        yield
    except (HandrailError, Cancelled):
        raise
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
            raise
        if isinstance(error, ValueError) and not has_reply():
            raise InputError(field, str(error)) from error
        kind, message = type(error).__name__, f": {error}" if isinstance(error, _SAFE_TO_LOG) else ""
        frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
        logger.error("The handler's %s failed with %s%s\n%s", name, kind, message, frames)
        raise HookError(f"The handler's {name} failed with {kind}. The log has the rest.") from error
