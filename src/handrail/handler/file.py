"""Runs a user's handler.py for `--handler`, and inspects one without running it when that flag is absent."""

import ast
import hashlib
import logging
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from handrail.checkpoint.handler_code import HANDLER_CLASS, has_own_code
from handrail.checkpoint.handler_code import HANDLER_FILE as HANDLER_FILE
from handrail.core.errors import HandrailError, LoadError
from handrail.handler.endpoint import EndpointHandler

if TYPE_CHECKING:
    from handrail.service.interface import Service

_MODULE = "handrail_handler"

logger = logging.getLogger(__name__)


class _StopBeforeLoad(BaseException):
    """Stops a handler's constructor at the point where it would load the model. See `HandlerFile.arguments`."""


class HandlerFile:
    """The EndpointHandler subclass in a user's file.

    Creating a HandlerFile runs that file. The subclass is constructed as Inference Endpoints constructs it, with the
    model's path as its only argument.
    """

    def __init__(self, file: Path) -> None:
        self._file = file = file.expanduser().absolute()
        try:
            source = file.read_bytes()
        except OSError as error:
            raise LoadError(f"--handler {file} cannot be read: {error.strerror}.") from None
        self.digest = hashlib.sha256(source).hexdigest()
        if fault := syntax_error(source):
            raise LoadError(f"{file} {fault}")
        module = sys.modules[_MODULE] = ModuleType(_MODULE)
        module.__file__ = str(file)
        sys.path.append(str(file.parent))  # for the modules beside it
        self._run(lambda: exec(compile(source, file, "exec"), vars(module)))
        found = vars(module).get("EndpointHandler")
        if not (isinstance(found, type) and issubclass(found, EndpointHandler)):
            raise LoadError(f"{file} should define `{HANDLER_CLASS}`. Only a subclass can be used here.")
        self._class = found

    def arguments(self, path: str, flags: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
        """Return the path and the settings that the class would load, without loading them.

        They are known only once its constructor calls ours. The constructor is stopped there, because the rest of it
        may use the model, and `check` and `batch` must be able to refuse a model before its weights are fetched.
        """
        asked: list[tuple[str, dict[str, Any]]] = []

        def ask(own_path: str, settings: Mapping[str, Any]) -> "Service":
            asked.append((own_path, dict(settings)))
            raise _StopBeforeLoad

        with suppress(_StopBeforeLoad):
            self.service(path, flags, ask)
        return asked[0]

    def service(
        self, path: str, flags: Mapping[str, Any], load: Callable[[str, Mapping[str, Any]], "Service"]
    ) -> "Service":
        """Construct the handler with `load` as its model loader, and return the service wrapped in its hooks.

        `flags` override the settings that the subclass passes to our constructor.
        """
        handler = self._class.__new__(self._class)
        loaded: list[Service] = []

        def load_for_command(own_path: str, own: Mapping[str, Any]) -> "Service":
            loaded.append(load(own_path or path, {**own, **flags}))
            return loaded[-1]

        handler._load_for_command = load_for_command
        try:
            self._run(lambda: self._class.__init__(handler, path))
        except BaseException:
            for service in loaded:
                service.close()
            raise
        if not loaded:
            raise LoadError(f"The class in {self._file} loads no model. Call super().__init__(path) in its __init__.")
        return handler._service

    def _run(self, code: Callable[[], object]) -> None:
        try:
            code()
        except HandrailError:
            raise
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno for frame in frames if frame.filename == str(self._file)]
            place = f", line {lines[-1]}," if lines else ""
            raise LoadError(f"{self._file}{place} failed with {type(error).__name__}: {error}") from error


def unused_warning(path: str) -> str | None:
    """Return a warning if the model has a handler.py with code that will not run. The file is only read."""
    from handrail.repo.locate import find_repo

    with suppress(HandrailError):  # the load will report the error
        root = find_repo(path)
        if has_own_code(root):
            file = root.file(HANDLER_FILE)
            return f"{HANDLER_FILE} has code of its own, which is not run. If you trust it, add --handler {file}."
    return None


def warn_if_unused(path: str) -> None:
    if warning := unused_warning(path):
        logger.warning("Warning: %s", warning)


def syntax_error(source: bytes) -> str | None:
    """Return why Python cannot compile the source, worded to follow the file's name, or None if it can."""
    try:
        compile(source, HANDLER_FILE, "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError) as error:
        if b"\0" in source:
            return "is not UTF-8 text, so Python cannot read it. Save it as UTF-8."
        return f"has a syntax error: {error}. Correct it."
    return None


def overrides_call(source: bytes) -> bool:
    return any(isinstance(node, ast.FunctionDef) and node.name == "__call__" for node in ast.walk(ast.parse(source)))
