"""The one list of the files that make up a model. They are what `bundle` uploads, and what tells versions apart."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from handrail.checkpoint.adapter_config import FILE as ADAPTER_CONFIG
from handrail.checkpoint.checkpoint import Checkpoint
from handrail.checkpoint.draft_file import DRAFT_FILE
from handrail.checkpoint.places import COPY_MARK, ModelFiles, own_places
from handrail.checkpoint.shards import weight_files
from handrail.checkpoint.tokenizer import chat_template_in, has_vocabulary
from handrail.checkpoint.tower import PROCESSOR_FILES, processor_home
from handrail.core.errors import LoadError
from handrail.core.settings_format import FILE_NAME
from handrail.repo.code_files import named_files, with_imports
from handrail.repo.folder import Folder
from handrail.repo.weight_files import adapter_file, trained_files, value_head_file

_TOKENIZER = r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens)\.json"
# These are read only where there is no tokenizer.json, or by a repo's own tokenizer class.
_VOCABULARY = r"(tokenizer|spiece|sentencepiece\.bpe)\.model|vocab\.json|merges\.txt|.+\.tiktoken"
_TEMPLATE = r"chat_template\.(jinja|json)"
_PROCESSOR = r"(pre)?processor_config\.json"
_GENERATION = r"generation_config\.json"
# Handrail reads none of these, but transformers needs them to open the same repo.
_FOR_TRANSFORMERS = r"(video_preprocessor|quantize|quant)_config\.json"
# Every file that describes a model, as opposed to holding its weights.
DESCRIPTIONS = "|".join(
    (r"(adapter_)?config\.json", _TOKENIZER, _VOCABULARY, _TEMPLATE, _PROCESSOR, _GENERATION, _FOR_TRANSFORMERS)
)


@dataclass(frozen=True)
class Lookup:
    """A folder that the loader looks in, and a pattern for the file names that it looks for there.

    It covers files that do not exist yet, because adding such a file changes the model too.
    """

    folder: Folder
    pattern: str
    affects_replies: bool = True

    @classmethod
    def of(cls, folder: Folder, names: Iterable[str | None], affects_replies: bool = True) -> "Lookup":
        return cls(folder, "|".join(re.escape(name) for name in names if name), affects_replies)

    def matches(self, name: str) -> bool:
        return re.fullmatch(self.pattern, name, re.IGNORECASE) is not None

    @property
    def names(self) -> list[str]:
        return sorted(filter(self.matches, self.folder.files))

    @property
    def paths(self) -> list[Path]:
        return [self.folder.path / name for name in self.names]


def model_lookups(checkpoint: Checkpoint) -> Iterator[Lookup]:
    """List the files of the model itself, with an adapter's base, but without named adapters or a draft model."""
    files = checkpoint.files
    yield from weight_lookups(checkpoint)
    yield from description_lookups(checkpoint)
    yield Lookup(files.base, _FOR_TRANSFORMERS, affects_replies=False)
    yield Lookup.of(files.folder, [DRAFT_FILE], affects_replies=False)
    if files.adapter_config:
        yield Lookup.of(files.folder, [ADAPTER_CONFIG])
    yield from _version_lookups(files)
    if checkpoint.config.has_vision_tower and checkpoint.tower is None:  # so that a host may still turn images on
        yield from (Lookup(place, f"{_PROCESSOR}|{_TEMPLATE}", affects_replies=False) for place in files.places)


def description_lookups(checkpoint: Checkpoint, named: Folder | None = None) -> Iterator[Lookup]:
    """List the configs, tokenizer, templates and code of the served model, or of the named adapter in `named`.

    With the weights and the settings, these decide the replies. A version's digest and a batch job both hash them.
    """
    files, trusted = checkpoint.files, checkpoint.settings.trust_remote_code
    places = adapter_places(checkpoint, named) if named else files.places
    yield Lookup(files.base, r"config\.json")
    if files.adapter_config and not named:
        yield Lookup(files.folder, r"config\.json")
    yield from _text_lookups(places, trusted)
    if checkpoint.tower is not None:
        yield from _image_lookups(places, trusted)
    yield from _code_lookups(files.base, "config.json", trusted)
    for place in _up_to(places, has_vocabulary):
        yield from _code_lookups(place, "tokenizer_config.json", trusted)


def weight_lookups(checkpoint: Checkpoint) -> Iterator[Lookup]:
    """List the model's weights, with one lookup for each save: the full weights, the adapter, and each further file."""
    files = checkpoint.files
    shards = weight_files(files.base, [])
    index = r"(pytorch_)?model\.{}\.index\.json".format("bin" if shards[0].endswith(".bin") else "safetensors")
    yield Lookup(files.base, "|".join([*map(re.escape, shards), *([index] if len(shards) > 1 else ())]))
    if files.adapter_config:
        yield from adapter_weight_lookups(files.folder)
    elif not adapter_file(files.folder):  # beside an adapter that is not served, these files belong to that adapter
        yield from (Lookup.of(files.folder, [name]) for name in trained_files(files.folder))
    if checkpoint.classifier:
        yield Lookup.of(files.folder, [value_head_file(files.folder)])


def adapter_weight_lookups(folder: Folder) -> Iterator[Lookup]:
    """List an adapter's own weights, and the files of any tensors that were trained in full beside it."""
    yield from (Lookup.of(folder, [name]) for name in (adapter_file(folder), *trained_files(folder)))


def adapter_places(checkpoint: Checkpoint, folder: Folder) -> list[Folder]:
    """Return the folders that a named adapter takes its files from: as if served alone, and then the served model's."""
    return [*own_places(folder), *own_places(checkpoint.files.base), *checkpoint.files.places]


def adapter_lookups(checkpoint: Checkpoint, name: str) -> Iterator[Lookup]:
    """List the files of a named adapter, and those that it takes from the served model or its base.

    Its handrail.toml is not marked as affecting replies, because only some of its values do.
    """
    named = checkpoint.adapters[name]
    folder, files = named.folder, ModelFiles(named.folder, checkpoint.files.base, named.adapter.config)
    yield from adapter_weight_lookups(folder)
    yield Lookup.of(folder, [ADAPTER_CONFIG])
    yield Lookup.of(folder, [DRAFT_FILE], affects_replies=False)
    places = [place for place in own_places(folder) if place not in checkpoint.files.places]
    yield from _text_lookups(places, trusted=False)
    yield from _vocabulary_lookups(files.places, trusted=False)
    yield from _version_lookups(files)
    yield from (Lookup.of(place, [FILE_NAME], affects_replies=False) for place in places)
    if checkpoint.tower is not None:
        yield from _image_lookups(files.places, checkpoint.settings.trust_remote_code)
    # The adapter may also take files from its base that the served model replaces with its own.
    served = list(description_lookups(checkpoint))
    differs = (
        named.tokenizer.chat_template != checkpoint.tokenizer.chat_template
        or named.eos_token_ids != checkpoint.eos_token_ids
    )
    for lookup in description_lookups(checkpoint, folder):
        if lookup not in served:
            yield replace(lookup, affects_replies=lookup.affects_replies and differs)


def all_lookups(checkpoint: Checkpoint) -> Iterator[Lookup]:
    """List everything that a start opens: the model, its named adapters and its draft model."""
    yield from model_lookups(checkpoint)
    for name in checkpoint.adapters:
        yield from adapter_lookups(checkpoint, name)
    if checkpoint.draft:
        yield from model_lookups(checkpoint.draft)


def files_affecting_replies(lookups: Iterable[Lookup]) -> Iterator[Path]:
    """Yield the files of those lookups that affect replies, and download any that are not yet here."""
    for lookup in lookups:
        for name in lookup.names if lookup.affects_replies else ():
            # Offline, the cache may lack a file that the load does not need. The load itself reports any that it needs.
            with suppress(LoadError):
                yield lookup.folder.file(name)


def _text_lookups(places: Sequence[Folder], trusted: bool) -> Iterator[Lookup]:
    yield from (Lookup(place, _GENERATION) for place in _up_to(places, lambda each: "generation_config.json" in each))
    yield from _vocabulary_lookups(places, trusted)
    for place in _up_to(places, chat_template_in):
        yield from _template_lookups(place)


def _vocabulary_lookups(places: Sequence[Folder], trusted: bool) -> Iterator[Lookup]:
    for place in _up_to(places, has_vocabulary):
        yield Lookup(place, _TOKENIZER)
        yield Lookup(place, _VOCABULARY, affects_replies=trusted or "tokenizer.json" not in place)


def _version_lookups(files: ModelFiles) -> Iterator[Lookup]:
    """List the files, apart from model cards, from which `trained_under` tells the version of transformers.

    Only that version affects replies, and not the rest of their contents.
    """
    yield from (Lookup(place, r"tokenizer_config\.json", affects_replies=False) for place in files.places)
    for place in own_places(files.folder) if files.adapter_config else ():
        yield Lookup(place, r"(generation_)?config\.json", affects_replies=False)
        yield Lookup.of(place, [COPY_MARK], affects_replies=False)


def _image_lookups(places: Sequence[Folder], trusted: bool) -> Iterator[Lookup]:
    home = processor_home(places)
    for place in _up_to(places, lambda each: each == home):
        yield Lookup(place, _PROCESSOR)
        yield Lookup(place, _FOR_TRANSFORMERS, affects_replies=False)
        yield from _template_lookups(place)
    for place in _up_to(places, lambda each: each.json("processor_config.json")):
        yield Lookup(place, r"processor_config\.json")
    for place in places if trusted else ():
        for config in PROCESSOR_FILES:
            yield from _code_lookups(place, config, trusted)


def _template_lookups(place: Folder) -> Iterator[Lookup]:
    yield Lookup(place, _TEMPLATE if "chat_template.jinja" in place else rf"{_TEMPLATE}|tokenizer_config\.json")
    yield Lookup(place / "additional_chat_templates", r".+\.jinja")


def _code_lookups(folder: Folder, config: str, trusted: bool) -> Iterator[Lookup]:
    """List the repo's modules that a config's auto_map names, the modules that they import, and their data files."""
    auto_map = folder.json(config).get("auto_map") or {}
    entries = auto_map.values() if isinstance(auto_map, dict) else [auto_map]
    classes = [each for entry in entries for each in (entry if isinstance(entry, list) else [entry])]
    names = [each.rpartition(".")[0] for each in classes if isinstance(each, str) and "--" not in each]
    if modules := with_imports(folder.path, (folder.path / f"{name}.py" for name in names)):
        data = {file for file in named_files(folder.path, modules) if file.suffix in (".txt", ".model")}
        for file in modules | data:
            yield Lookup.of(folder / file.parent.relative_to(folder.path).as_posix(), [file.name], trusted)


def _up_to(places: Iterable[Folder], has_it: Callable[[Folder], object]) -> Iterator[Folder]:
    """Yield the places up to and including the first that has what the loader is looking for."""
    for place in places:
        yield place
        if has_it(place):
            return
