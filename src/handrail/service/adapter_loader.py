"""Turns an adapter's folder into a version that can answer requests, and that needs none of its files from then on."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from handrail.checkpoint.checkpoint import Checkpoint, NamedAdapter
from handrail.checkpoint.named_adapter import AdapterReader, find_adapter, find_on_hub
from handrail.core import faults
from handrail.core.engine_request import LoadedAdapter
from handrail.core.errors import InputError, LoadError
from handrail.core.model_version import ModelVersion
from handrail.core.rollout import VersionSource
from handrail.core.runner import Runner
from handrail.media.interface import ImageEncoder
from handrail.repo.folder import Folder
from handrail.service.versions import VersionBuilder

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class ServedVersion:
    version: ModelVersion
    source: VersionSource
    nbytes: int  # what it counts towards `max_adapter_bytes`


class AdapterLoader:
    """Loads adapters beside one served checkpoint. Only one thread at a time may use it."""

    def __init__(
        self, checkpoint: Checkpoint, runner: Runner, plan: Mapping[str, Any], vision: ImageEncoder | None
    ) -> None:
        self._checkpoint, self._runner, self._vision = checkpoint, runner, vision
        self._reader, self._builder = AdapterReader(checkpoint), VersionBuilder(checkpoint, plan, vision)
        self.expects_grammars = False  # if true, each adapter's vocabulary is prepared for grammars as it loads

    def served_model(self, name: str) -> ServedVersion:
        """Return the version of the checkpoint itself, whose weights the runner has loaded already."""
        return self._build(name, None, self._vision, 0)

    def read(self, path: str, on_hub: bool) -> NamedAdapter:
        """Find and check the adapter at a path or a Hub id. With `on_hub`, `path` is never taken for a folder."""
        if not path:
            raise InputError("path", "is empty. Give the adapter's folder or Hub id.")
        folder = find_on_hub(path) if on_hub else find_adapter(Folder(self._checkpoint.files.folder.repo), path)
        self._reader.refresh()
        return self._reader.read(folder)

    def load(self, name: str, found: NamedAdapter, check_room: Callable[[int], None]) -> ServedVersion:
        """Load an adapter's weights, once `check_room` has accepted their size."""
        vision = self._vision and self._vision.with_adapter(found.folder, found.adapter.config)
        nbytes = found.adapter.weights.nbytes + (vision.nbytes if vision else 0)
        check_room(nbytes)
        try:
            served = self._build(name, found, vision, nbytes)
        except LoadError as error:
            raise LoadError(f"The adapter {name} cannot be served. {error}") from error
        version = served.version
        if self.expects_grammars:
            version.loaded.grammars.tokenizer_info()
        try:
            weights = self._runner.load_adapter(replace(found.adapter))  # a copy, so that nothing it caches is kept
        except Exception as error:
            if faults.is_out_of_memory(error):
                raise LoadError(
                    f"Memory ran out for the adapter {name}. Unload one, or set max_adapter_bytes to keep more free."
                ) from error
            raise
        logger.info("Loaded the adapter %s from %s, with the digest %s.", name, found.folder, version.identity.digest)
        for warning in found.warnings:
            logger.warning("About the adapter %s: %s", name, warning)
        loaded = replace(version.loaded, adapter=LoadedAdapter(version.identity, weights))
        return replace(served, version=replace(version, loaded=loaded))

    def _build(self, name: str, named: NamedAdapter | None, vision: ImageEncoder | None, nbytes: int) -> ServedVersion:
        version, files_digest = self._builder.build(name, named, vision)
        served = self._checkpoint.files.folder
        repo = (named.folder if named else served).repo
        # A repo's root may hold the settings for the weights in a subfolder, unless it is the served model's root.
        folder = named.folder.path if named and repo is served.repo else repo.root
        path = f"{repo.name}@{repo.revision}" if repo.revision else str(folder.resolve())
        return ServedVersion(version, VersionSource(version.identity, path, bool(repo.revision), files_digest), nbytes)
