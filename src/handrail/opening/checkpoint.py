"""Finds, reads and checks a model's files, and returns a `Checkpoint`. No weights are downloaded or loaded."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from handrail.checkpoint import versions
from handrail.checkpoint.checkpoint import Checkpoint
from handrail.checkpoint.classifier import (
    read_classifier,
    value_head,
)
from handrail.checkpoint.config import context_length, read_config
from handrail.checkpoint.conversion import refuse_outdated_copies
from handrail.checkpoint.draft import check_same_vocabulary, draft_settings
from handrail.checkpoint.draft_file import read_draft_file
from handrail.checkpoint.extra_weights import account_for_files, read_trained, with_trained_towers
from handrail.checkpoint.find import find_files, find_other
from handrail.checkpoint.layout import NOT_FOR_TEXT
from handrail.checkpoint.named_adapter import AdapterReader, find_adapter
from handrail.checkpoint.run_settings import generation_config, settings_file_of
from handrail.checkpoint.shards import weight_files
from handrail.checkpoint.tokenizer import check_vocabulary, eos_token_ids, load_tokenizer
from handrail.checkpoint.tower import TEXT_ONLY, tower_test, why_no_images
from handrail.checkpoint.trainer import empty_file_notes, read_trainer_record
from handrail.checkpoint.weights import Weights, read_headers
from handrail.core.errors import HandrailError, LoadError, OutdatedError
from handrail.core.faults import describe
from handrail.core.settings_sources import SettingsSources
from handrail.opening.tensors import check_tensors, layout_of
from handrail.repo.folder import Folder
from handrail.repo.locate import find_repo
from handrail.repo.weight_files import value_head_file


def open_checkpoint(path: str, arguments: Mapping[str, Any], settings_text: str | None = None) -> Checkpoint:
    """Find, read and check the model at `path`. If `settings_text` is given, it replaces the repo's handrail.toml."""
    sources = SettingsSources(arguments)  # a bad argument is refused before anything is downloaded
    with examining(path):
        root = find_repo(path)
        return _with_draft(root, _open(root, sources, settings_text))


@contextmanager
def examining(path: str) -> Iterator[None]:
    """Turn a library's own exception within the block into an error that names the model at `path`."""
    try:
        yield
    except HandrailError:
        raise
    except Exception as error:
        raise OutdatedError(
            f"{path or 'The model'} could not be examined under transformers {versions.VERSION}, which may be no fault "
            f"of its files: {describe(error)}"
        ) from error


def _with_draft(root: Folder, target: Checkpoint) -> Checkpoint:
    """Return the checkpoint with the draft model that its settings name, opened and checked."""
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
    shared_context = min(draft.context_length, target.context_length)
    return replace(target, draft=replace(draft, settings=draft_settings(settings, shared_context)))


def _with_adapters(root: Folder, checkpoint: Checkpoint, only_in_repo: bool) -> Checkpoint:
    """Return the checkpoint with the named adapters that its settings list, read and checked."""
    reader, adapters = AdapterReader(checkpoint), {}
    for name, path in checkpoint.settings.adapters.items():
        try:
            adapters[name] = reader.read(find_adapter(root, path, only_in_repo))
        except LoadError as error:
            raise LoadError(f"The adapter {name} cannot be served. {error}") from error
    headed = [name for name, each in adapters.items() if value_head_file(each.folder)]
    notes = [f"The value head beside the adapter {name} is not used." for name in headed]
    notes += [f"About the adapter {name}: {warning}" for name, each in adapters.items() for warning in each.warnings]
    return replace(checkpoint, adapters=adapters, notes=(*checkpoint.notes, *notes))


def _open(root: Folder, sources: SettingsSources, settings_text: str | None) -> Checkpoint:
    notes: list[str] = []
    sources = sources.with_file(settings_file_of(root, notes) if settings_text is None else settings_text)
    files = find_files(root, sources.resolve(), notes)

    generation = generation_config(files.places)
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
    config, layout, weights, adapter = check_tensors(
        files, tensors, trained, reward_head, config, layout, trusted, notes
    )
    vocab_size = config.vocab_size
    check_vocabulary(tokenizer, max((vocab_size, *layout.shapes.get(layout.embeddings, ())[:1])), notes)
    classifier = read_classifier(files, config, tokenizer, notes)
    tower = {name: tensors[name] for name in filter(tower_test(config, layout, settings), tensors)}
    no_images = "it is a classifier" if classifier else why_no_images(config, tower, files.places, settings)
    if not no_images:
        notes = [note for note in notes if NOT_FOR_TEXT not in note]
    elif no_images != TEXT_ONLY and not classifier:
        notes.append(f"Images are refused: {no_images}.")
    if drafts := read_draft_file(files.folder, vocab_size):
        notes.append(f"Drafts also come from a table of {len(drafts.table.followers):,} n-grams from `handrail tune`.")
        if adapter or weights.downloaded:  # otherwise `Checkpoint.download` does this
            drafts.check_model(weights, adapter)
    checkpoint = Checkpoint(
        name=root.repo.name,
        revision=root.repo.revision,
        files=files,
        settings=settings,
        sources=sources,
        config=config,
        tokenizer=tokenizer,
        eos_token_ids=eos_token_ids(tokenizer, config, generation, settings.eos_token_id),
        context_length=context_length(config, settings.runner != "packed", notes),
        vocab_size=vocab_size,
        notes=tuple(notes),
        layout=layout,
        weights=weights,
        adapter=adapter,
        drafts=drafts,
        classifier=classifier,
        tower=None if no_images else Weights(tower),
        no_images=no_images,
    )
    return _with_adapters(root, checkpoint, sources.is_from_file("adapters"))
