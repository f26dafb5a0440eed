"""The digests by which a job identifies its model, so that one output never mixes the replies of two models.

A model is identified by its files' contents, because it may move, and a trainer may save other weights in its place.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from handrail.batch import resume_migration
from handrail.batch.handler_data import data_files
from handrail.checkpoint.checkpoint import Checkpoint
from handrail.checkpoint.conversion import file_digest
from handrail.checkpoint.inventory import adapter_lookups, files_affecting_replies, model_lookups
from handrail.checkpoint.places import own_places
from handrail.checkpoint.tokenizer_versions import trained_under
from handrail.checkpoint.trainer import ARGUMENTS, read_trainer_record
from handrail.core.json_values import Json
from handrail.repo.code_files import with_imports
from handrail.repo.folder import Folder


class JobFiles:
    """The files of a model, of some of its named adapters, and of the modules and data of a `--handler` file."""

    def __init__(self, checkpoint: Checkpoint, adapters: Iterable[str], handler: Path | None = None) -> None:
        self._checkpoint = checkpoint
        self._model = set(files_affecting_replies(model_lookups(checkpoint)))
        self._adapters = {
            name: set(files_affecting_replies(adapter_lookups(checkpoint, name)))
            for name in adapters
            if name in checkpoint.adapters
        }
        self._modules = with_imports(handler.parent, [handler]) - {handler} if handler else set()
        root = Folder(checkpoint.files.folder.repo).path
        self._data = data_files(root, {handler, *self._modules}) - self._model if handler else set()
        self._all = self._model.union(self._modules, *self._adapters.values())

    def stamps(self) -> dict[Path, tuple[int, ...]]:
        """Return values that are equal at two moments only if no file was written, replaced or deleted in between."""
        stamps: dict[Path, tuple[int, ...]] = {}
        for file in self._all:
            with suppress(FileNotFoundError):
                status = file.stat()
                stamps[file] = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        return stamps

    def digests(self) -> Json:
        """Return the digests that a `.resume` file stores, and those that its migration needs."""
        with ThreadPoolExecutor(8) as pool:
            every = self._all | self._data
            known = dict(zip(every, pool.map(file_digest, every), strict=True))
        model = _by_name(self._model, known)
        if record := read_trainer_record(self._checkpoint.files.folder).as_file():
            model[ARGUMENTS] = hashlib.sha256(record).hexdigest()
        # The version of transformers that trained a model decides its token ids, and only the model card may state it.
        places, adapters = self._checkpoint.files.places, {}
        for name, files in sorted(self._adapters.items()):
            version = trained_under([*own_places(self._checkpoint.adapters[name].folder), *places])
            adapters[name] = _digest([_by_name(files, known), version])
        return {
            "model": _digest([model, trained_under(places)]),
            "adapters": adapters,
            "files": model | _by_name(self._modules, known),
            **({"data": _by_name(self._data, known)} if self._data else {}),
            resume_migration.KEY: resume_migration.old_digests(self._checkpoint, self._adapters, known),
        }


def _by_name(files: Iterable[Path], known: Mapping[Path, str]) -> dict[str, str]:
    """Return the files' digests by file name. Files with one name, as in an adapter and its base, share an entry."""
    digests = defaultdict(set)
    for file in files:
        digests[file.name].add(known[file])
    return {name: " ".join(sorted(digests[name])) for name in sorted(digests)}


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
