"""Finds and reads named adapters, which share the served base. One that needs more than that base is refused."""

import hashlib
import json
from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from handrail.checkpoint.adapter import Adapter, check_lora, read_adapter
from handrail.checkpoint.adapter_config import read_adapter_config
from handrail.checkpoint.base_match import ROUNDING, BaseMatcher, nearly_equal
from handrail.checkpoint.checkpoint import Checkpoint, NamedAdapter
from handrail.checkpoint.config import read_config
from handrail.checkpoint.draft_file import read_draft_file
from handrail.checkpoint.expert_lora import read_mixture_adapter
from handrail.checkpoint.extra_weights import beside_named_adapter
from handrail.checkpoint.find import find_model
from handrail.checkpoint.handler_code import HANDLER_FILE, has_own_code
from handrail.checkpoint.inventory import adapter_places
from handrail.checkpoint.places import ModelFiles, own_places
from handrail.checkpoint.run_settings import generation_config, settings_home
from handrail.checkpoint.tokenizer import (
    chat_template_in,
    check_vocabulary,
    eos_token_ids,
    has_vocabulary,
    load_tokenizer,
    splits_alike,
)
from handrail.checkpoint.tokenizer_versions import SETTINGS, trained_under
from handrail.checkpoint.trainer import ARGUMENT_FILES, read_trainer_record
from handrail.checkpoint.weights import Weights
from handrail.core.adapter_settings import AdapterValues, adapter_settings
from handrail.core.errors import LoadError
from handrail.core.settings import Settings
from handrail.core.settings_format import FILE_NAME
from handrail.core.settings_sources import SettingsSources, generation_values, warn_of_unapplied
from handrail.core.validation import brief
from handrail.repo.folder import Folder, read_start, some
from handrail.repo.locate import ID_AND_REVISION, open_repo
from handrail.repo.stored import Stored, as_float32
from handrail.repo.weight_files import adapter_file, trained_files

_ALONE = "Serve it as a model of its own."
_FULL_WEIGHTS = (
    "Full weights cannot be loaded into a running server. Serve it as a model of its own on another port, send the "
    "traffic there, and then stop this server, which finishes its requests first. See docs/versions.md."
)
_ROWS_AT_ONCE = 1024


def find_adapter(root: Folder, path: str, only_in_repo: bool = False) -> Folder:
    """Return the adapter's folder. `path` is a folder of the served repo, any other folder, or a Hub id.

    A Hub id may end in @revision. With `only_in_repo`, only a folder of the served repo is accepted.
    """
    inside = root / path
    if not Path(path).is_absolute() and (inside.files or inside.folders):
        if only_in_repo and not inside.path.resolve().is_relative_to(root.path.resolve()):
            raise LoadError(f"{inside} leads out of the repo, where its own {FILE_NAME} may not go. Copy it in.")
        return _found(inside)
    if only_in_repo:
        raise LoadError(f"{root} has no folder {path}, and its own {FILE_NAME} may name only its own folders.")
    return _found(Folder(open_repo(path)))


def find_on_hub(path: str) -> Folder:
    from handrail.repo.hub import open_on_hub

    if not (parts := ID_AND_REVISION.fullmatch(path)):
        raise LoadError(f"{brief(path)} is no Hub id such as owner/name or owner/name@revision.")
    return _found(Folder(open_on_hub(parts[1], parts[2] or "main")))


def declared_settings(root: Folder, files: ModelFiles, sources: SettingsSources) -> dict[str, Settings]:
    """Return each named adapter's settings, as far as the handrail.toml files and `sources` decide them.

    This opens no model, so a batch job can use it to read its input and to lay out its output first.
    """
    server, found = sources.resolve(), {}
    for name, path in server.adapters.items():
        places = own_places(find_adapter(root, path, sources.is_from_file("adapters")))
        home = next((place for place in places if FILE_NAME in place and place not in files.places), None)
        values = AdapterValues({}, _file_values(home), home is not None)
        found[name] = adapter_settings(server, sources, files.adapter_config is not None, values)[0]
    return found


def listed_again(served: Checkpoint) -> Checkpoint:
    """Return the checkpoint with its folder as it is now. A folder keeps its first list of files, which may be gone."""
    return replace(served, files=replace(served.files, folder=replace(served.files.folder)))


def own_values(model: Checkpoint | NamedAdapter) -> Mapping[str, Any]:
    """Return the settings that a model's own files give it: its handrail.toml, and its trainer's system prompt."""
    if isinstance(model, Checkpoint):
        folder, file = model.files.folder, model.sources.file_values
    else:
        folder, file = model.folder, _file_values(settings_home(model.folder))
    return _with_trained_prompt(folder, list(own_places(folder)), file)


def _with_trained_prompt(folder: Folder, own: list[Folder], file: Mapping[str, Any]) -> Mapping[str, Any]:
    trained_with = read_trainer_record(folder).system_prompt if _has_trainer_record(own) else None
    return {"system_prompt": trained_with, **file} if trained_with else file


def _has_trainer_record(places: list[Folder]) -> bool:
    return any(name in place for place in places for name in ARGUMENT_FILES)


def _found(root: Folder) -> Folder:
    """Return the folder with the adapter's weights, which the setting `subfolder` in its own file may name."""
    return find_model(root, _file_values(root).get("subfolder"), [])


class AdapterReader:
    """Reads named adapters, and checks that each can share one served checkpoint."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._good_tokenizers: set[bytes] = set()  # by digest, as the adapters of one trainer all bring the same
        self._tokenizers: dict[str, Any] = {}  # by the files that decide them, with one copy of those that split alike
        self._with_templates = WeakValueDictionary[tuple[Any, str], Any]()  # copies of those, by their template
        self.bases = BaseMatcher(checkpoint.files.base, checkpoint.layout, checkpoint.settings.trust_remote_code)
        self._may_be_retrained = False

    def refresh(self) -> None:
        """Forget what may have changed since the start. The served model's folder may even hold a new adapter now."""
        self.bases.forget()
        self._may_be_retrained = True

    def read(self, folder: Folder) -> NamedAdapter:
        """Return the adapter in `folder`. Raise LoadError if it needs its own base, tokens or server."""
        served, base = self._checkpoint, str(self._checkpoint.files.base)
        self._check_base_is_bare()
        if not adapter_file(folder):
            raise LoadError(f"{folder} holds a whole model, and no adapter_model.safetensors. {_FULL_WEIGHTS}")
        places = [place for place in own_places(folder) if place not in served.files.places]
        if self._may_be_retrained and folder == served.files.folder:
            places = list(own_places(folder))
        file = _file_values(next((place for place in places if FILE_NAME in place), None))
        if file.get("use_adapter") is False:
            raise LoadError(f"{folder} stands for a whole model, as its {FILE_NAME} has use_adapter = false. {_ALONE}")
        settings, warnings = self._settings(folder, places, file)
        config = read_adapter_config(folder)
        if served.classifier or config.task_type == "SEQ_CLS":
            raise LoadError(f"{folder} cannot share a base, as a classifier has one head and its labels. {_ALONE}")
        adapter, whole = read_adapter(folder, config, base, served.layout, [], served.settings.trust_remote_code)
        whole |= beside_named_adapter(folder, served.layout, served.settings)
        if own := [name for name, stored in whole.items() if not _same(stored, served.weights.stored.get(name))]:
            raise LoadError(f"{folder} cannot share a base, as it has its own {some(own)}. {_ALONE}")
        if adapter is None and served.tower:  # it adapts only the vision tower
            adapter = Adapter(folder.file(adapter_file(folder) or ""), base, config, Weights({}), None)
        elif adapter is None:
            raise LoadError(f"{folder} cannot share a base, as it adapts no layer that is served. {_ALONE}")
        elif adapter.plain:
            check_lora(adapter, served.layout)
        elif mixture := read_mixture_adapter(adapter, served.layout):
            adapter = mixture
        else:
            raise LoadError(f"{folder} cannot share a base, as {adapter.reason}. {_ALONE}")
        if broken := [
            name for name in adapter.weights if not np.isfinite(as_float32(adapter.weights.read(name))).all()
        ]:
            raise LoadError(f"{folder} has NaN or infinite values in {some(broken, 2)}. Its training has diverged.")
        if not served.settings.base_model:
            named = {"base_model_name_or_path": file["base_model"], "revision": None} if "base_model" in file else {}
            self.bases.check(folder, config.model_copy(update=named))
        self._check_rope(folder)
        self._check_tokenizer(places)
        tokenizer = self._tokenizer(folder, places)
        check_vocabulary(
            tokenizer, max((served.vocab_size, *served.layout.shapes.get(served.layout.embeddings, ())[:1])), []
        )
        ends = eos_token_ids(tokenizer, served.config, generation_config(self._places(folder)), settings.eos_token_id)
        if any(map(has_own_code, places)):
            warnings.append(
                f"Its {HANDLER_FILE} has code of its own, which is not run. Move that into the server's hooks."
            )
        if drafts := read_draft_file(folder, served.vocab_size):
            drafts.check_model(served.weights, adapter)
        ends |= self._named_end_token(places)
        return NamedAdapter(folder, adapter, settings, tokenizer, ends, tuple(warnings), drafts)

    def _check_base_is_bare(self) -> None:
        """Raise LoadError if the served checkpoint is an adapter that has changed its base's weights."""
        served = self._checkpoint
        folder, used = served.files.folder, served.weights.files | (served.tower.files if served.tower else set())
        own = {adapter_file(folder), *trained_files(folder)} if served.files.adapter_config else ()
        changing = {file.name for file in used if file.name in own}
        if changing or (served.adapter and not served.adapter.plain):
            cause = f" with the weights in {some(changing)}" if changing else ""
            raise LoadError(
                f"{served.name} is an adapter that changes its base{cause}, so no other can share that. Serve the "
                f"base, {served.files.base}."
            )

    def _check_rope(self, folder: Folder) -> None:
        """Raise LoadError if the adapter, served alone, would get other RoPE options than the served model has."""
        served, files = self._checkpoint, self._checkpoint.files
        if "config.json" not in folder and not (files.adapter_config and "config.json" in files.folder):
            return
        own = read_config(files.base, folder, served.settings.trust_remote_code, []).position_options
        shared = served.config.position_options
        if name := next((name for name in ("rope_type", *own, *shared) if own.get(name) != shared.get(name)), None):
            home = folder if "config.json" in folder else files.base
            raise LoadError(
                f"{folder} cannot share a base, as it has other RoPE options: {name} is {brief(own.get(name))} by "
                f"{home}/config.json, and {brief(shared.get(name))} in the served model. {_ALONE}"
            )

    def _check_tokenizer(self, places: list[Folder]) -> None:
        """Raise LoadError if the adapter's tokenizer gives a token another id than the served tokenizer does."""
        if (home := next((place for place in places if "tokenizer.json" in place), None)) is None:
            return
        if (digest := hashlib.sha256(read_start(home.file("tokenizer.json"))).digest()) in self._good_tokenizers:
            return
        served, saved = self._checkpoint, home.json("tokenizer.json")
        try:
            vocabulary = saved["model"]["vocab"]
            ids = dict(vocabulary) if isinstance(vocabulary, dict) else {e[0]: n for n, e in enumerate(vocabulary)}
            ids |= {token["content"]: token["id"] for token in saved.get("added_tokens") or ()}
            # A token without embeddings, such as one that was added for padding, was never trained on.
            ids = {token: number for token, number in ids.items() if number < served.vocab_size}
        except (KeyError, TypeError, IndexError):
            raise LoadError(f"{home}/tokenizer.json has no vocabulary. Upload it again, or delete it.") from None
        if other := [token for token, n in ids.items() if served.tokenizer.convert_tokens_to_ids(token) != n]:
            raise LoadError(f"{home} cannot share a base, as it has another tokenizer: see {some(other)}. {_ALONE}")
        self._good_tokenizers.add(digest)

    def _settings(self, folder: Folder, own: list[Folder], file: Mapping[str, Any]) -> tuple[Settings, list[str]]:
        """Return the adapter's settings, and warnings. `own` are its folders, and `file` is its handrail.toml."""
        served = self._checkpoint
        warn_of_unapplied(generation_config(own))
        defaults = generation_values(generation_config(self._places(folder)))
        has_file = any(FILE_NAME in place for place in own)
        if not has_file and not _has_trainer_record(own) and served.settings.system_prompt is not None:
            # Nothing says what it was trained with, so the prompt that the served model's trainer recorded applies too.
            defaults["system_prompt"] = served.settings.system_prompt
        values = AdapterValues(defaults, _with_trained_prompt(folder, own, file), has_file)
        return adapter_settings(served.settings, served.sources, served.files.adapter_config is not None, values)

    def _places(self, folder: Folder) -> list[Folder]:
        return adapter_places(listed_again(self._checkpoint), folder)

    def _tokenizer(self, folder: Folder, own: list[Folder]) -> Any:
        """Return the tokenizer and chat template that the adapter would get as a model of its own."""
        tokenizer = self._without_template(folder, own)
        template = next(filter(None, map(chat_template_in, self._places(folder))), tokenizer.chat_template)
        if template == tokenizer.chat_template:
            return tokenizer
        key = (tokenizer, json.dumps(template, sort_keys=True))
        if (copied := self._with_templates.get(key)) is None:
            copied = self._with_templates[key] = copy(tokenizer)  # a shallow copy shares the vocabulary
            copied.chat_template = template
        return copied

    def _without_template(self, folder: Folder, own: list[Folder]) -> Any:
        """Return a tokenizer that gives the same ids as the adapter's own. Its template is the served model's."""
        served = self._checkpoint
        if any(has_vocabulary(place) and "tokenizer.json" not in place for place in own):
            # Only the installed transformers could read this vocabulary, and it need not be the version that trained.
            return served.tokenizer
        places = self._places(folder)
        files = [it.file(name) for it in own_places(folder) for name in ("tokenizer.json", SETTINGS) if name in it]
        key = f"{trained_under(places)} {[hashlib.sha256(read_start(file)).hexdigest() for file in files]}"
        if key not in self._tokenizers:
            tokenizer = load_tokenizer(places, served.config, served.settings.trust_remote_code, [])
            tokenizer.chat_template = served.tokenizer.chat_template
            known = dict.fromkeys((served.tokenizer, *self._tokenizers.values()))
            self._tokenizers[key] = next((each for each in known if _works_alike(each, tokenizer)), tokenizer)
        return self._tokenizers[key]

    def _named_end_token(self, own: list[Folder]) -> set[int]:
        """Return the end token in the adapter's tokenizer_config.json, even if the served tokenizer is used."""
        token = next((place.json(SETTINGS).get("eos_token") for place in own if SETTINGS in place), None)
        token = token.get("content") if isinstance(token, dict) else token
        number = self._checkpoint.tokenizer.get_added_vocab().get(token) if isinstance(token, str) else None
        return {number} if number is not None and number < self._checkpoint.vocab_size else set()


def _file_values(home: Folder | None) -> Mapping[str, Any]:
    """Return the validated settings of the handrail.toml in `home`, if there is one."""
    file = home.file(FILE_NAME) if home and FILE_NAME in home else None
    return SettingsSources.empty().with_file(file).file_values


def _works_alike(one: Any, other: Any) -> bool:
    """Return whether two tokenizers with one vocabulary give the same ids, and start, end and parse replies alike."""

    def roles(tokenizer: Any) -> tuple[Any, ...]:
        return tokenizer.bos_token, tokenizer.eos_token, tokenizer.init_kwargs.get("response_template")

    return splits_alike(one, other) and roles(one) == roles(other)


def _same(copy: Stored, original: Stored | None) -> bool:
    """Return whether a whole tensor saved with an adapter equals the base's, apart from rounding to its type.

    peft saves the embeddings beside an adapter that targets them, trained or not, in the type that it trained in.
    """
    if original is None or copy.shape != original.shape:
        return False
    rows = range(copy.shape[0])
    parts = (rows[start : start + _ROWS_AT_ONCE] for start in rows[::_ROWS_AT_ONCE])
    rounding = 0.0 if copy.dtype in ("float32", original.dtype) else ROUNDING
    return all(nearly_equal(copy.read(part), original.read(part), rounding) for part in parts)
