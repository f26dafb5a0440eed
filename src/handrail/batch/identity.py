"""What a job records of its model, so that one output never mixes the replies of two.

A model is known by the contents of its files: it may move, and a trainer may save other weights in its place.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from handrail.batch.handler_data import data_files
from handrail.checkpoint.checkpoint import Checkpoint
from handrail.checkpoint.conversion import file_digest
from handrail.checkpoint.inventory import Lookup, adapter_lookups, model_lookups
from handrail.checkpoint.places import own_places
from handrail.checkpoint.tokenizer_versions import trained_under
from handrail.checkpoint.trainer import ARGUMENTS, read_trainer_record
from handrail.core.errors import LoadError
from handrail.core.json_values import Json
from handrail.repo.code_files import with_imports
from handrail.repo.folder import Folder
from handrail.repo.weight_files import trained_files


class JobFiles:
    """The files of a model, of some of its named adapters, and of the modules and data of a `--handler` file."""

    def __init__(self, checkpoint: Checkpoint, adapters: Iterable[str], handler: Path | None = None) -> None:
        self._checkpoint = checkpoint
        self._model = set(_fetched(model_lookups(checkpoint)))
        self._adapters = {
            name: set(_fetched(adapter_lookups(checkpoint, name))) for name in adapters if name in checkpoint.adapters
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
        """Return the digests that a `.resume` file stores, and under `unlisted` those that older files stored."""
        with ThreadPoolExecutor(8) as pool:
            every = self._all | self._data
            known = dict(zip(every, pool.map(file_digest, every), strict=True))
        model = _by_name(self._model, known)
        if record := read_trainer_record(self._checkpoint.files.folder).as_file():
            model[ARGUMENTS] = hashlib.sha256(record).hexdigest()
        # The version of transformers that trained a model decides its token ids, and may be told by its card alone.
        places, adapters = self._checkpoint.files.places, {}
        for name, files in sorted(self._adapters.items()):
            version = trained_under([*own_places(self._checkpoint.adapters[name].folder), *places])
            adapters[name] = _digest([_by_name(files, known), version])
        return {
            "model": _digest([model, trained_under(places)]),
            "adapters": adapters,
            "files": model | _by_name(self._modules, known),
            **({"data": _by_name(self._data, known)} if self._data else {}),
            "unlisted": _unlisted_digests(self._checkpoint, self._adapters, known),
        }


def _fetched(lookups: Iterable[Lookup]) -> Iterator[Path]:
    for lookup in lookups:
        for name in lookup.names if lookup.affects_replies else ():
            # Without a network, a cache may lack a file that another takes precedence over. The load needs the rest.
            with suppress(LoadError):
                yield lookup.folder.file(name)


def _by_name(files: Iterable[Path], known: Mapping[Path, str]) -> dict[str, str]:
    """Return a digest for each name. An adapter and its base may both have a file of that name."""
    digests = defaultdict(set)
    for file in files:
        digests[file.name].add(known[file])
    return {name: " ".join(sorted(digests[name])) for name in sorted(digests)}


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _unlisted_digests(checkpoint: Checkpoint, adapters: Iterable[str], known: Mapping[Path, str]) -> Json:
    """Return `model` and `adapters` as they were computed for a `.resume` file that does not list its `files`."""

    def digests(files: Iterable[Path]) -> list[str]:
        return sorted(known.get(file) or file_digest(file) for file in files if file.is_file())

    weights = checkpoint.weights.files | (checkpoint.adapter.weights.files if checkpoint.adapter else set())
    configs = [file.parent / "config.json" for file in weights]
    configs += [checkpoint.folder / name for name in ("config.json", "adapter_config.json", "tokenizer.json")]
    # Such a job ran without these weights, so a model that has any must not match it.
    weights |= {checkpoint.folder / name for name in trained_files(checkpoint.files.folder)}
    model = sorted(set(digests({*weights, *configs})))
    named = {}
    for name in adapters:
        found = checkpoint.adapters[name]
        own = digests({*found.adapter.weights.files, found.folder.file("adapter_config.json")})
        named[name] = hashlib.sha256(" ".join(own).encode()).hexdigest()
    facts = [model, checkpoint.tokenizer.chat_template, sorted(checkpoint.eos_token_ids)]
    return {"model": _digest(facts), "adapters": named}
