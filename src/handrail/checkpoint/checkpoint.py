"""The checked description of a model, which the planner and the runners work from."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from handrail.checkpoint import tensor_check
from handrail.checkpoint.adapter import Adapter
from handrail.checkpoint.config import CheckpointConfig
from handrail.checkpoint.draft_file import DraftFile
from handrail.checkpoint.layout import Layout, describe_model
from handrail.checkpoint.places import ModelFiles
from handrail.checkpoint.tower import TEXT_ONLY, is_generic
from handrail.checkpoint.weights import Weights
from handrail.core.classifier import Classifier
from handrail.core.settings import Settings
from handrail.core.settings_sources import SettingsSources
from handrail.models import ModelConfig
from handrail.repo.folder import Folder

SPARE_ADAPTER_BYTES = 256_000_000


@dataclass(frozen=True)
class NamedAdapter:
    """An adapter that is served beside the model, and that a request chooses by name."""

    folder: Folder
    adapter: Adapter
    settings: Settings  # those of its requests, by the rule in `adapter_settings`
    tokenizer: Any  # with its chat template; adapters that tokenise alike and have one template share the object
    eos_token_ids: frozenset[int]  # as for a `Checkpoint`, so its templates may add more
    warnings: tuple[str, ...]  # about what in its folder does not apply, in sentences that call the adapter "it"
    drafts: DraftFile | None = None


@dataclass(frozen=True)
class Checkpoint:
    """A model whose files have been read and checked.

    `config` describes `weights` as they are served, so it shows any resizing or untying that an adapter did.
    """

    name: str
    revision: str | None
    files: ModelFiles
    settings: Settings
    sources: SettingsSources  # where the settings came from, which decides what a named adapter inherits
    config: CheckpointConfig
    tokenizer: Any
    eos_token_ids: frozenset[int]
    context_length: int
    vocab_size: int
    notes: tuple[str, ...]
    layout: Layout
    weights: Weights
    adapter: Adapter | None
    draft: "Checkpoint | None" = None  # the model that the setting draft_model names, unless that is "self"
    drafts: DraftFile | None = None  # the table from `handrail tune`
    classifier: Classifier | None = None
    adapters: Mapping[str, NamedAdapter] = field(default_factory=dict)  # from the setting adapters
    # The tensors of the vision tower and its projector, under their saved names. It is None if images are refused, and
    # empty for a repo's own code, whose tower is among `weights`.
    tower: Weights | None = None
    no_images: str = TEXT_ONLY  # why images are refused, if there is no `tower`

    @property
    def folder(self) -> Path:
        return self.files.folder.path

    @property
    def adapter_room(self) -> int:
        """Return the bytes to keep free for the adapters that the settings name, and for one more to swap in.

        With an admin key, the served adapter may get two later versions at once: a live one and a candidate.
        """
        sizes = [each.adapter.weights.nbytes for each in self.adapters.values()]
        versions = 2 * self.adapter.weights.nbytes if self.adapter and self.settings.admin_key else 0
        expected = sum(sizes) + max([*sizes, versions, SPARE_ADAPTER_BYTES]) if sizes or self.settings.admin_key else 0
        return self.settings.max_adapter_bytes or expected

    @property
    def num_embeddings(self) -> int:
        """Return how many token ids the model can read. It writes only those below `vocab_size`, which may be less."""
        return max((self.vocab_size, *self.layout.shapes.get(self.layout.embeddings, ())[:1]))

    @property
    def generic_images(self) -> bool:
        """Return whether any images go through the model's own processor and `generate`, and not as embeddings."""
        return is_generic(self.config, self.settings)

    @cached_property
    def model_config(self) -> ModelConfig | None:
        """Return the description of the model's layers, or None if `models` has none or the repo's own code runs."""
        return describe_model(self.config, self.settings.trust_remote_code)

    def download(self) -> Self:
        """Fetch any weights that are still on the Hub, and return the checkpoint to load.

        Only the weights' values show whether the output layer is really tied to the embeddings, so the result may have
        another config than this checkpoint.
        """
        if self.draft and not self.draft.weights.downloaded:
            return replace(self, draft=self.draft.download()).download()
        files = self.weights.files | (self.tower.files if self.tower else set())
        if not (absent := [file.name for file in files if not file.exists()]):
            return self
        self.files.base.fetch(*absent)
        notes = list(self.notes)
        tensors, config = tensor_check.settle_tie(self.weights.stored, self.layout, self.config, notes)
        if self.drafts and not self.files.adapter_config:  # an adapter's table was checked as it was opened
            self.drafts.check_model(Weights(tensors), None)
        return replace(self, config=config, weights=Weights(tensors), notes=tuple(dict.fromkeys(notes)))
