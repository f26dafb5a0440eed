"""Handrail's exceptions, grouped by who can fix the problem. Each message names the cause and the fix."""

import difflib
from collections.abc import Iterable


class HandrailError(Exception):
    """Base of every error that Handrail raises on purpose."""


class InputError(HandrailError, ValueError):
    """The request is at fault. `field` is the part of it to change."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field = field
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.field}: {self.problem}"


class PromptTooLongError(InputError):
    """The prompt leaves no room for an answer."""


class UnknownModelError(InputError):
    """The request names a model or an adapter that is not served."""


class LoadError(HandrailError):
    """The model cannot be served as it was uploaded or configured."""


class OutdatedError(LoadError):
    """The installed transformers or peft may be too old for the model. A bundle then tries its own, newer ones."""


class SettingsError(LoadError):
    """A setting is unknown, has a bad value, or comes from a place that may not set it."""


class EngineError(HandrailError):
    """A valid request could not be finished."""


class HookError(EngineError):
    """A user's handler code raised an exception other than ValueError, which would blame the request."""


class OverloadedError(EngineError):
    """The queue is full. The same request may succeed later."""


class ClosedError(EngineError):
    """The engine was closed or has died, and takes no more requests."""


class DeviceLostError(EngineError):
    """A fault has left the GPU unusable for the life of the process, so the engine stops."""


class BatchError(HandrailError):
    """A batch job cannot start or go on. What it has written stays."""


class BundleError(HandrailError):
    """A folder cannot be made into a bundle, or uploaded."""


class TuneError(HandrailError):
    """A model cannot be tuned as asked."""


class ExportError(HandrailError):
    """A model cannot be written to a new folder. Nothing is left half-written."""


def suggest(name: str, known: Iterable[str]) -> str:
    """Return " Did you mean X?" with the known name nearest to a misspelt one, or "" if none is near."""
    nearest = difflib.get_close_matches(name[:100].lower(), list(known), n=1, cutoff=0.7)
    return f" Did you mean {nearest[0]}?" if nearest else ""
