"""The named adapters that a request may choose, which can be loaded and unloaded while the engine runs."""

import logging
import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from handrail.checkpoint.checkpoint import SPARE_ADAPTER_BYTES, Checkpoint, NamedAdapter
from handrail.checkpoint.named_adapter import AdapterReader, find_adapter, find_on_hub
from handrail.core import faults
from handrail.core.engine_request import LoadedAdapter
from handrail.core.errors import InputError, LoadError, UnknownModelError, suggest
from handrail.core.identity import Identity
from handrail.core.model_version import ModelVersion
from handrail.core.resources import available_memory
from handrail.core.runner import Runner
from handrail.core.settings import check_adapter_name
from handrail.core.validation import brief
from handrail.media.interface import ImageEncoder
from handrail.repo.folder import Folder, some
from handrail.service.versions import VersionBuilder

# What Hugging Face's clients send as `model` when their user gave none.
_NO_MODEL = ("", "tgi", "dummy")

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class _Entry:
    version: ModelVersion
    nbytes: int


class AdapterRegistry:
    """The registry of the served model's version and those of its named adapters.

    Each request keeps the version that it was given, so an adapter can be replaced at any time.
    """

    def __init__(
        self, checkpoint: Checkpoint, runner: Runner, plan: Mapping[str, Any], vision: ImageEncoder | None
    ) -> None:
        settings = checkpoint.settings
        self._checkpoint, self._runner, self._vision = checkpoint, runner, vision
        self._reader, self._builder = AdapterReader(checkpoint), VersionBuilder(checkpoint, plan, vision)
        self._entries: dict[str, _Entry] = {}  # replaced and never changed, so that readers need no lock
        self._changing = threading.Lock()
        self._checks_names = bool(settings.adapters or settings.admin_key)
        self._expects_grammars = False
        self.default = self._builder.build(settings.served_name or checkpoint.name, None, vision)
        self._own_names = (self.default.identity.name, checkpoint.name)
        logger.info("Serving %s, with the digest %s.", self.default.identity.name, self.default.identity.digest)
        spare = available_memory() // 2 if plan.get("device", "cpu") == "cpu" else SPARE_ADAPTER_BYTES
        self._max_bytes = settings.max_adapter_bytes or max(checkpoint.adapter_room, spare)
        for name, found in checkpoint.adapters.items():
            self._add(name, found)

    def versions(self) -> list[ModelVersion]:
        return [self.default, *(entry.version for entry in self._entries.values())]

    def find(self, adapter_id: str | None, model: str | None) -> ModelVersion:
        if not adapter_id:
            return self._choose("model", model or "")
        if model in self._entries and model != adapter_id:
            raise InputError("adapter_id", "names one adapter, and model another. Send one of them.")
        return self._choose("adapter_id", adapter_id)

    def expect_grammars(self) -> None:
        """Prepare each version's vocabulary for grammars now, and that of a later adapter as it loads."""
        self._expects_grammars = True
        for version in self.versions():
            version.loaded.grammars.tokenizer_info()

    def load(self, name: str, path: str, on_hub: bool = False) -> Identity:
        """Add or replace an adapter, or raise and change nothing. With `on_hub`, `path` is never taken for a folder."""
        try:
            check_adapter_name(name)
        except ValueError as error:
            raise InputError("name", str(error)) from None
        if not path:
            raise InputError("path", "is empty. Give the adapter's folder or Hub id.")
        with self._changing:
            root = Folder(self._checkpoint.files.folder.repo)
            folder = find_on_hub(path) if on_hub else find_adapter(root, path)
            self._reader.bases.forget()
            return self._add(name, self._reader.read(folder))

    def unload(self, name: str) -> Identity:
        with self._changing:
            if name == self.default.identity.name:
                raise InputError("name", "is that of the model itself. Only a named adapter can be unloaded.")
            if (gone := self._entries.get(name)) is None:
                raise self._unknown("name", name)
            self._entries = {other: entry for other, entry in self._entries.items() if other != name}
        logger.info("Unloaded the adapter %s.", name)
        return gone.version.identity

    def close(self) -> None:
        self._entries = {}

    def _choose(self, field: str, name: str) -> ModelVersion:
        if entry := self._entries.get(name):
            return entry.version
        if name in self._own_names:
            return self.default
        if field == "model" and (name in _NO_MODEL or not self._checks_names):
            return self.default
        if not self._checks_names:
            raise InputError(field, f"is {brief(name)}, and no adapters are set up here. Remove it.")
        raise self._unknown(field, name)

    def _add(self, name: str, found: NamedAdapter) -> Identity:
        if name in self._own_names:
            raise LoadError(f"{name} is the name of the model itself. Give the adapter another.")
        vision = self._vision and self._vision.with_adapter(found.folder, found.adapter.config)
        nbytes = found.adapter.weights.nbytes + (vision.nbytes if vision else 0)
        others = sum(entry.nbytes for other, entry in self._entries.items() if other != name)
        if others + nbytes > self._max_bytes:
            raise LoadError(
                f"The adapter {name} takes {nbytes / 1e6:,.1f} MB beside the others' {others / 1e6:,.1f}, and the "
                f"limit (max_adapter_bytes) is {self._max_bytes / 1e6:,.1f} MB. Unload one, or raise the setting."
            )
        try:
            version = self._builder.build(name, found, vision)
        except LoadError as error:
            raise LoadError(f"The adapter {name} cannot be served. {error}") from error
        if self._expects_grammars:
            version.loaded.grammars.tokenizer_info()
        try:
            weights = self._runner.load_adapter(replace(found.adapter))  # a copy, so that nothing it caches is kept
        except Exception as error:
            if faults.is_out_of_memory(error):
                raise LoadError(
                    f"Memory ran out for the adapter {name}. Unload one, or set max_adapter_bytes to keep more free."
                ) from error
            raise
        loaded = replace(version.loaded, adapter=LoadedAdapter(version.identity, weights))
        self._entries = self._entries | {name: _Entry(replace(version, loaded=loaded), nbytes)}
        self._checks_names = True
        logger.info("Loaded the adapter %s from %s, with the digest %s.", name, found.folder, version.identity.digest)
        for warning in found.warnings:
            logger.warning("About the adapter %s: %s", name, warning)
        return version.identity

    def _unknown(self, field: str, name: str) -> UnknownModelError:
        known = [version.identity.name for version in self.versions()]
        hint = suggest(name, known) or f" Choose from {some(known, 8)}."
        return UnknownModelError(field, f"is {brief(name)}, which is not served here.{hint}")
