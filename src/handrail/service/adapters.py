"""The named adapters that a request may choose, which can be loaded and unloaded while the engine runs."""

import hashlib
import logging
import threading
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

from handrail.checkpoint.checkpoint import SPARE_ADAPTER_BYTES, Checkpoint, NamedAdapter
from handrail.checkpoint.named_adapter import AdapterReader, find_adapter, find_on_hub
from handrail.checkpoint.weights import Weights
from handrail.core import faults
from handrail.core.engine_request import LoadedAdapter
from handrail.core.errors import InputError, LoadError, UnknownModelError, suggest
from handrail.core.identity import Identity
from handrail.core.request import Request
from handrail.core.resources import available_memory
from handrail.core.runner import Runner
from handrail.core.settings import check_adapter_name
from handrail.core.validation import brief
from handrail.media.interface import ImageEncoder
from handrail.prompts.prompter import Prompter
from handrail.repo.folder import Folder, some

# What Hugging Face's clients send as `model` when their user gave none.
_NO_MODEL = ("", "tgi", "dummy")

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class _Entry:
    adapter: LoadedAdapter
    nbytes: int


class AdapterRegistry:
    """The registry of named adapters.

    Each request keeps the version that it was prepared with, so an adapter can be replaced at any time.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        runner: Runner,
        eos_token_ids: frozenset[int],
        on_cpu: bool,
        vision: ImageEncoder | None,
    ) -> None:
        settings = checkpoint.settings
        self._checkpoint, self._runner, self._eos_token_ids = checkpoint, runner, eos_token_ids
        self._reader, self.default_vision = AdapterReader(checkpoint), vision
        self._entries: dict[str, _Entry] = {}  # replaced and never changed, so that readers need no lock
        self._prompters = WeakKeyDictionary[LoadedAdapter, Prompter]()
        self._by_tokenizer: dict[Any, Prompter] = {}  # adapters with the same tokenizer share a prompter
        self._changing = threading.Lock()
        self._checks_names = bool(settings.adapters or settings.admin_key)
        base_digest = Weights(
            {**checkpoint.weights.stored, **(checkpoint.tower.stored if checkpoint.tower else {})}
        ).digest(sampled=True)
        own = checkpoint.adapter.digest() if checkpoint.adapter else None
        self._base = Identity(checkpoint.name, str(checkpoint.files.base), base_digest)
        self.default = replace(
            self._base, name=settings.served_name or checkpoint.name, digest=self._digest(own, vision)
        )
        logger.info("Serving %s, with the digest %s.", self.default.name, self.default.digest)
        spare = available_memory() // 2 if on_cpu else SPARE_ADAPTER_BYTES
        self._max_bytes = settings.max_adapter_bytes or max(checkpoint.adapter_room, spare)
        for name, found in checkpoint.adapters.items():
            self._add(name, found)

    def identities(self) -> list[Identity]:
        return [self.default, *(entry.adapter.identity for entry in self._entries.values())]

    def find(self, model: str) -> Identity:
        adapter = self._choose("model", model)
        return adapter.identity if adapter else self.default

    def resolve(self, request: Request) -> LoadedAdapter | None:
        if not request.adapter_id:
            return self._choose("model", request.model or "")
        if request.model in self._entries and request.model != request.adapter_id:
            raise InputError("adapter_id", "names one adapter, and model another. Send one of them.")
        return self._choose("adapter_id", request.adapter_id)

    def own_prompter(self, adapter: LoadedAdapter | None) -> Prompter | None:
        """Return the adapter's own prompter if it tokenises differently from the model, and otherwise None."""
        return self._prompters.get(adapter) if adapter else None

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
            if name == self.default.name:
                raise InputError("name", "is that of the model itself. Only a named adapter can be unloaded.")
            if (gone := self._entries.get(name)) is None:
                raise self._unknown("name", name)
            self._entries = {other: entry for other, entry in self._entries.items() if other != name}
        logger.info("Unloaded the adapter %s.", name)
        return gone.adapter.identity

    def close(self) -> None:
        self._entries = {}

    def _choose(self, field: str, name: str) -> LoadedAdapter | None:
        if entry := self._entries.get(name):
            return entry.adapter
        if name in (self.default.name, self._base.name):
            return None
        if field == "model" and (name in _NO_MODEL or not self._checks_names):
            return None
        if not self._checks_names:
            raise InputError(field, f"is {brief(name)}, and no adapters are set up here. Remove it.")
        raise self._unknown(field, name)

    def _add(self, name: str, found: NamedAdapter) -> Identity:
        if name in (self.default.name, self._base.name):
            raise LoadError(f"{name} is the name of the model itself. Give the adapter another.")
        if not found.eos_tokens <= self._eos_token_ids:
            raise LoadError(
                f"{found.folder} cannot share a base, as it ends a reply with another token "
                f"({min(found.eos_tokens - self._eos_token_ids)}). Serve it as a model of its own."
            )
        vision = self.default_vision and self.default_vision.with_adapter(found.folder, found.adapter.config)
        nbytes = found.adapter.weights.nbytes + (vision.nbytes if vision else 0)
        others = sum(entry.nbytes for other, entry in self._entries.items() if other != name)
        if others + nbytes > self._max_bytes:
            raise LoadError(
                f"The adapter {name} takes {nbytes / 1e6:,.1f} MB beside the others' {others / 1e6:,.1f}, and the "
                f"limit (max_adapter_bytes) is {self._max_bytes / 1e6:,.1f} MB. Unload one, or raise the setting."
            )
        identity = replace(self._base, name=name, digest=self._digest(found.adapter.digest(), vision))
        try:
            weights = self._runner.load_adapter(replace(found.adapter))  # a copy, so that nothing it caches is kept
        except Exception as error:
            if faults.is_out_of_memory(error):
                raise LoadError(
                    f"Memory ran out for the adapter {name}. Unload one, or set max_adapter_bytes to keep more free."
                ) from error
            raise
        loaded = LoadedAdapter(identity, weights, vision)
        if found.tokenizer is not None:
            self._prompters[loaded] = self._prompter_of(found.tokenizer)
        self._entries = self._entries | {name: _Entry(loaded, nbytes)}
        self._checks_names = True
        logger.info("Loaded the adapter %s from %s, with the digest %s.", name, found.folder, identity.digest)
        return identity

    def _prompter_of(self, tokenizer: Any) -> Prompter:
        if tokenizer not in self._by_tokenizer:
            images = self.default_vision or self._checkpoint.no_images
            self._by_tokenizer[tokenizer] = Prompter(tokenizer, self._checkpoint.settings, images)
        return self._by_tokenizer[tokenizer]

    def _digest(self, adapter: str | None, vision: ImageEncoder | None) -> str:
        parts = f"{self._base.digest} {adapter} {vision and vision.digest}"
        return hashlib.sha256(parts.encode()).hexdigest()[:32]

    def _unknown(self, field: str, name: str) -> UnknownModelError:
        known = [identity.name for identity in self.identities()]
        hint = suggest(name, known) or f" Choose from {some(known, 8)}."
        return UnknownModelError(field, f"is {brief(name)}, which is not served here.{hint}")
