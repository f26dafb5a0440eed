"""The file in which a server keeps the operator's changes to its versions, so that a restart does not undo them."""

import logging
import threading
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel, ValidationError

from handrail.core.errors import LoadError, SettingsError
from handrail.core.files import write_atomically
from handrail.core.rollout import Rollout, VersionSource
from handrail.core.validation import first_problem
from handrail.server.errors import NotSavedError

if TYPE_CHECKING:
    from handrail.service.interface import Service

FORMAT = 1
_START_OVER = "delete {} to serve what the command names"

logger = logging.getLogger(__name__)


class _Header(BaseModel):
    versions_format: int


class _Saved(_Header):
    """The file's content. It has only the names that the operator has changed, and the settings decide the others."""

    started: VersionSource | None = None  # what the command named, from which a version may have taken settings
    model: Rollout[VersionSource] | None = None  # the served model, whose name may differ at the next start
    adapters: dict[str, Rollout[VersionSource] | None] = {}  # None stands for an adapter that was unloaded


class VersionsFile:
    """Creating this gives `service` the versions that the file lists, or raises LoadError. Any thread may call it."""

    def __init__(self, file: Path, service: "Service") -> None:
        self._file, self._service = file.expanduser().resolve(), service
        self._lock = threading.Lock()
        self._saved = self._read()
        started = service.list_rollouts()[0].live
        try:
            self._restore()
        except LoadError as error:
            raise LoadError(f"{error} Put its files back, or {_START_OVER.format(self._file)}.") from error
        self._adopt(started)
        try:
            self._write()  # so that a file which cannot be written stops the start, and not the first promotion
        except OSError as error:
            raise SettingsError(f"versions_file {self._file} cannot be written: {error.strerror}.") from None

    def save(self, name: str) -> None:
        """Record the versions that `name` has now."""
        with self._lock:
            rollout = next((each for each in self._service.list_rollouts() if each.name == name), None)
            if name == self._service.info.name:
                self._saved.model = rollout
            else:
                self._saved.adapters[name] = rollout
            try:
                self._write()
            except OSError as error:
                raise NotSavedError(
                    f"The change has taken effect, but a restart would undo it, as {self._file} cannot be written: "
                    f"{error.strerror}. The next change writes the file again."
                ) from None

    def _restore(self) -> None:
        service, saved = self._service, self._saved
        for identity in service.list_models()[1:]:
            if identity.name in saved.adapters and saved.adapters[identity.name] is None:
                service.unload_adapter(identity.name)
        model = saved.model and replace(saved.model, name=service.info.name)
        for rollout in filter(None, (model, *saved.adapters.values())):
            service.restore_rollout(rollout)
            logger.info("The live version of %s is from %s, as %s says.", rollout.name, rollout.live.path, self._file)

    def _adopt(self, started: VersionSource) -> None:
        """Note the restored versions' digests. Raise LoadError if one has changed with the model that was started."""
        saved, rollouts = self._saved, {each.name: each for each in self._service.list_rollouts()}

        def restored(name: str, source: VersionSource) -> VersionSource:
            now = next((each for each in rollouts[name].versions.values() if each.has_same_files(source)), source)
            if now.identity.digest != source.identity.digest:
                if saved.started and not saved.started.has_same_files(started):
                    raise LoadError(
                        f"{source.path} would answer otherwise than it did as a version of {name}, since the server "
                        f"was then started with what {saved.started.path} held, whose settings it may have taken. "
                        f"Start the server as before, or {_START_OVER.format(self._file)}."
                    )
                logger.warning("%s has a new digest, as the server's settings have changed.", source.path)
            return now

        saved.model = saved.model and saved.model.map(partial(restored, self._service.info.name))
        saved.adapters = {name: each and each.map(partial(restored, name)) for name, each in saved.adapters.items()}
        saved.started = started

    def _read(self) -> _Saved:
        try:
            data = self._file.read_bytes()
            if (found := _Header.model_validate_json(data).versions_format) != FORMAT:
                problem = f"has format {found}, and this Handrail reads format {FORMAT}"
                raise LoadError(f"{self._file} {problem}. Upgrade Handrail, or {_START_OVER.format('it')}.")
            return _Saved.model_validate_json(data)
        except FileNotFoundError:
            return _Saved(versions_format=FORMAT)
        except OSError as error:
            raise SettingsError(f"versions_file {self._file} cannot be read: {error.strerror}.") from None
        except ValidationError as error:
            field = error.errors()[0]["loc"] and first_problem(error)[0]
            problem = f"its {field} is missing or wrong" if field else "it holds no JSON object"
            raise SettingsError(f"{self._file} is no file of versions, as {problem}. Name a new file.") from None

    def _write(self) -> None:
        write_atomically(self._file, self._saved.model_dump_json(indent=2).encode() + b"\n", durable=True)
