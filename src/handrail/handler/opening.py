"""How every command opens its model, with the class that `--handler` names or without one."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from handrail.handler.file import HandlerFile, warn_if_unused

if TYPE_CHECKING:
    from handrail.checkpoint.checkpoint import Checkpoint
    from handrail.service.interface import Service


class ModelWithHandler:
    """A command's model, flags and handler file, for a command that looks at the model before it loads the weights.

    Call `open_checkpoint`, start a service from the checkpoint, and pass that through `with_hooks`.
    """

    def __init__(self, path: str, flags: Mapping[str, Any], file: Path | None) -> None:
        self._path, self._flags = path, flags
        self.handler = HandlerFile(file) if file else None

    @cached_property
    def arguments(self) -> tuple[str, Mapping[str, Any]]:
        """The path and the settings to load. A handler's constructor may change the path and add settings."""
        return self.handler.arguments(self._path, self._flags) if self.handler else (self._path, self._flags)

    def open_checkpoint(self, settings_text: str | None = None) -> "Checkpoint":
        """Find and check the model's files. `settings_text` stands in for its settings file."""
        from handrail.opening.checkpoint import open_checkpoint

        return open_checkpoint(*self.arguments, settings_text)

    def with_hooks(self, service: "Service") -> "Service":
        """Build the handler around a running service, and return the service that runs its hooks."""
        return self.handler.service(self._path, self._flags, lambda *_: service) if self.handler else service


def load_with_handler(path: str, flags: Mapping[str, Any], file: Path | None) -> "Service":
    """Load the model and return its service. If `file` is given, the hooks of the class in it wrap the service."""
    from handrail.service.assembly import load_service

    if file:
        return HandlerFile(file).service(path, flags, load_service)
    warn_if_unused(path)
    return load_service(path, flags)
