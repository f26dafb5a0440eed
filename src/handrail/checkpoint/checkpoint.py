"""From a path to a checked description of the model: find, read, check. No weights are downloaded or loaded."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from handrail.checkpoint import tensor_check, versions
from handrail.checkpoint.adapter import Adapter, check_lora, read_adapter
from handrail.checkpoint.classifier import (
    adapter_head,
    own_head,
    read_classifier,
    value_head,
    with_head,
    with_value_head,
    without_output,
)
from handrail.checkpoint.config import drop_stale_quantization, read_config, stored_quantization
from handrail.checkpoint.conversion import refuse_outdated_copies
from handrail.checkpoint.draft import check_same_vocabulary, draft_settings
from handrail.checkpoint.extra_weights import account_for_files, read_trained, with_trained_text, with_trained_towers
from handrail.checkpoint.find import ModelFiles, find_files, find_other, find_repo, weight_files
from handrail.checkpoint.layout import NOT_FOR_TEXT, Layout, describe_model, layout_of
from handrail.checkpoint.named_adapter import AdapterReader, NamedAdapter, find_adapter
from handrail.checkpoint.rope import context_length
from handrail.checkpoint.run_settings import settings_file_of
from handrail.checkpoint.tokenizer import check_vocabulary, eos_token_ids, load_tokenizer
from handrail.checkpoint.tower import TEXT_ONLY, in_tower, why_no_images
from handrail.checkpoint.trainer import empty_file_notes, read_trainer_record
from handrail.checkpoint.weights import Weights, read_headers
from handrail.core.classifier import Classifier
from handrail.core.errors import HandrailError, LoadError, OutdatedError
from handrail.core.faults import describe
from handrail.core.settings import Settings
from handrail.core.settings_sources import SettingsSources
from handrail.models import ModelConfig
from handrail.repo.folder import Folder
from handrail.repo.tensor_files import Stored
from handrail.repo.weight_files import value_head_file

SPARE_ADAPTER_BYTES = 256_000_000


@dataclass(frozen=True)
class Checkpoint:
    """`config` describes `weights` as they are served: resized or untied, where an adapter did that."""

    name: str
    revision: str | None
    files: ModelFiles
    settings: Settings
    config: Any
    tokenizer: Any
    eos_token_ids: frozenset[int]
    context_length: int
    vocab_size: int
    notes: tuple[str, ...]
    layout: Layout
    weights: Weights
    adapter: Adapter | None
    draft: "Checkpoint | None" = None  # the setting draft_model's, unless that is "self"
    classifier: Classifier | None = None
    adapters: Mapping[str, NamedAdapter] = field(default_factory=dict)  # the setting's
    tower: Weights | None = None  # the vision tower's and its projector's, under their saved names
    no_images: str = TEXT_ONLY  # the cause, where there is no `tower`

    @property
    def folder(self) -> Path:
        return self.files.folder.path

    @property
    def adapter_room(self) -> int:
        """The bytes to keep free for named adapters: those at the start, and one more to swap in."""
        sizes = [each.adapter.weights.nbytes for each in self.adapters.values()]
        expected = sum(sizes) + max([*sizes, SPARE_ADAPTER_BYTES]) if sizes or self.settings.admin_key else 0
        return self.settings.max_adapter_bytes or expected

    @cached_property
    def model_config(self) -> ModelConfig | None:
        return describe_model(self.config, self.settings.trust_remote_code)

    def download(self) -> Self:
        """Fetch the weights, if they are on the Hub, and settle what their headers could not."""
        if self.draft and not self.draft.weights.downloaded:
            return replace(self, draft=self.draft.download()).download()
        files = self.weights.files | (self.tower.files if self.tower else set())
        if not (absent := [file.name for file in files if not file.exists()]):
            return self
        self.files.base.fetch(*absent)
        tensors, notes = dict(self.weights.stored), list(self.notes)
        tensor_check.settle_tie(tensors, self.layout, self.config, notes)
        return replace(self, weights=Weights(tensors), notes=tuple(dict.fromkeys(notes)))


def open_checkpoint(path: str, arguments: Mapping[str, Any], settings_text: str | None = None) -> Checkpoint:
    """`settings_text` stands in for the repo's handrail.toml."""
    sources = SettingsSources(arguments)  # a bad argument is refused before anything is downloaded
    try:
        root = find_repo(path)
        return _with_draft(root, _open(root, sources, settings_text))
    except HandrailError:
        raise
    except Exception as error:
        raise OutdatedError(
            f"{path or 'The model'} could not be examined under transformers {versions.VERSION}, which may be no fault "
            f"of its files: {describe(error)}"
        ) from error


def _with_draft(root: Folder, target: Checkpoint) -> Checkpoint:
    settings = target.settings
    if target.classifier and settings.draft_model:
        raise LoadError("draft_model is set, and this model is a classifier, which writes no text. Unset it.")
    if (name := settings.draft_model) and not settings.speculation:
        return replace(target, notes=(*target.notes, "draft_model is not loaded, as speculation is false."))
    if not name or name == "self":
        return target
    try:
        draft = _open(find_other(root, name), SettingsSources.empty(), settings_text="")
    except LoadError as error:
        raise LoadError(f"draft_model is {name}, which cannot be opened. {error}") from error
    if draft.classifier:
        raise LoadError(f"draft_model is {name}, which is a classifier. Name a model that writes text.")
    check_same_vocabulary(name, draft.tokenizer, target.tokenizer)
    context_length = min(draft.context_length, target.context_length)
    return replace(target, draft=replace(draft, settings=draft_settings(settings, context_length)))


def _with_adapters(root: Folder, checkpoint: Checkpoint, only_in_repo: bool) -> Checkpoint:
    reader, adapters = AdapterReader(checkpoint), {}
    for name, path in checkpoint.settings.adapters.items():
        try:
            adapters[name] = reader.read(find_adapter(root, path, only_in_repo))
        except LoadError as error:
            raise LoadError(f"The adapter {name} cannot be served. {error}") from error
    headed = [name for name, each in adapters.items() if value_head_file(each.folder)]
    notes = (f"The value head beside the adapter {name} is not used." for name in headed)
    return replace(checkpoint, adapters=adapters, notes=(*checkpoint.notes, *notes))


def _open(root: Folder, sources: SettingsSources, settings_text: str | None) -> Checkpoint:
    notes: list[str] = []
    sources = sources.with_file(settings_file_of(root, notes) if settings_text is None else settings_text)
    files = find_files(root, sources.resolve(), notes)

    generation = next((p.json("generation_config.json") for p in files.places if "generation_config.json" in p), {})
    settings = sources.resolve(generation)
    trusted, record = settings.trust_remote_code, read_trainer_record(files.folder)
    if record.system_prompt and settings.system_prompt is None:
        settings = settings.model_copy(update={"system_prompt": record.system_prompt})
        notes.append("The system prompt is the one in the trainer's arguments. Set system_prompt to change it.")
    notes += empty_file_notes(files.folder)
    config = read_config(files.base, files.folder if files.adapter_config else None, trusted, notes)
    layout = layout_of(config, trusted)
    tokenizer = load_tokenizer(files.places, config, trusted, notes)

    refuse_outdated_copies(files)
    full_weights = weight_files(files.base, notes)
    account_for_files(files, full_weights, layout, notes)
    tensors, wrapped = read_headers(files.base, full_weights, trusted)
    if wrapped:
        notes.append("Removed a training wrapper's prefix from the tensors' names.")
    trained = read_trained(files, full_weights, trusted, notes)
    tensors = with_trained_towers(tensors, trained, layout)
    reward_head = value_head(files, tensors, record, trusted, notes)
    tensors = {name: stored for name, stored in tensors.items() if stored not in reward_head.values()}
    layout, weights, adapter = _check_tensors(files, tensors, trained, reward_head, config, layout, trusted, notes)
    vocab_size = config.get_text_config().vocab_size
    check_vocabulary(tokenizer, max((vocab_size, *layout.shapes.get(layout.embeddings, ())[:1])), notes)
    classifier = read_classifier(files, config, tokenizer, notes)
    no_images = "it is a classifier" if classifier else why_no_images(config, tensors, files.places, settings)
    if not no_images:
        notes = [note for note in notes if NOT_FOR_TEXT not in note]
    elif no_images != TEXT_ONLY and not classifier:
        notes.append(f"Images are refused: {no_images}.")
    checkpoint = Checkpoint(
        name=root.repo.name,
        revision=root.repo.revision,
        files=files,
        settings=settings,
        config=config,
        tokenizer=tokenizer,
        eos_token_ids=eos_token_ids(tokenizer, config, generation, vocab_size),
        context_length=context_length(config, settings.runner != "packed", notes),
        vocab_size=vocab_size,
        notes=tuple(notes),
        layout=layout,
        weights=weights,
        adapter=adapter,
        classifier=classifier,
        tower=None if no_images else Weights({name: tensors[name] for name in filter(in_tower, tensors)}),
        no_images=no_images,
    )
    return _with_adapters(root, checkpoint, sources.is_from_file("adapters"))


def _check_tensors(
    files: ModelFiles,
    tensors: dict[str, Stored],
    trained: Mapping[str, Stored],
    reward_head: Mapping[str, Stored],
    config: Any,
    layout: Layout,
    trusted: bool,
    notes: list[str],
) -> tuple[Layout, Weights, Adapter | None]:
    """Check the base's tensors, then those that replace them. A config that is out of date is corrected."""
    base = str(files.base)
    drop_stale_quantization(config, tensors, notes)
    if head := own_head(files.base, config, tensors):
        layout = with_head(head, config, trusted)
    tensors = tensor_check.with_both_ends(tensor_check.with_model_names(tensors, layout, notes), layout)
    layout = tensor_check.follow_resized_embeddings(tensors, layout, config, trusted, notes)
    quantized = bool(stored_quantization(config))
    repacked = stored_quantization(config).get("quant_method") == "gemma"  # its embeddings have other names too
    if (describe_model(config, trusted) and not repacked) or tensors.keys() == layout.shapes.keys():
        tensor_check.compare(tensors, layout, quantized, base)
    elif not quantized:  # else only the format's own package can tell, which it does at the load
        from handrail.hf.model import dry_run

        dry_run(config, Weights(tensors), layout, trusted, base)

    if trained:
        tensors = with_trained_text(tensors, trained, layout)
        layout = tensor_check.follow_resized_embeddings(tensors, layout, config, trusted, notes)
    if reward_head:
        layout, tensors = with_value_head(reward_head, tensors, config, layout, trusted, notes)
    elif head := adapter_head(files, head is not None, trusted):
        before, layout = layout, with_head(head, config, trusted)
        tensors = without_output(tensors, before, layout, notes)
    adapter = None
    if files.adapter_config:
        adapter, replaced = read_adapter(files.folder, files.adapter_config, base, layout, notes, trusted)
        tensors = tensor_check.with_replaced(tensors, replaced, layout)
        layout = tensor_check.follow_resized_embeddings(tensors, layout, config, trusted, notes)
    tensor_check.settle_tie(tensors, layout, config, notes)
    tensor_check.settle_skipped_layers(tensors, layout, config)
    if adapter and adapter.plain:
        check_lora(adapter, layout)
    elif adapter:
        from handrail.hf.architecture import empty_model
        from handrail.hf.peft_model import with_adapter

        with_adapter(empty_model(config, trusted), adapter)
    return layout, Weights(tensors), adapter
