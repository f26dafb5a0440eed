"""Finds and reads named adapters, which share the served base. One that needs more than that base is refused."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from handrail.checkpoint.adapter import Adapter, check_lora, read_adapter
from handrail.checkpoint.adapter_config import read_adapter_config
from handrail.checkpoint.base_match import ROUNDING, BaseMatcher, nearly_equal
from handrail.checkpoint.checkpoint import Checkpoint, NamedAdapter
from handrail.checkpoint.expert_lora import read_mixture_adapter
from handrail.checkpoint.extra_weights import beside_named_adapter
from handrail.checkpoint.find import find_model
from handrail.checkpoint.places import own_places
from handrail.checkpoint.tokenizer import (
    chat_template_in,
    has_vocabulary,
    load_tokenizer,
    processor_templates,
    splits_alike,
)
from handrail.checkpoint.tokenizer_versions import SETTINGS, trained_under
from handrail.checkpoint.weights import Weights
from handrail.core.errors import LoadError
from handrail.core.settings_format import FILE_NAME
from handrail.core.settings_sources import SettingsSources
from handrail.core.validation import brief
from handrail.repo.folder import Folder, Repo, read_start, some
from handrail.repo.locate import ID_AND_REVISION, open_repo
from handrail.repo.stored import Stored, as_float32
from handrail.repo.weight_files import adapter_file, trained_files

_ALONE = "Serve it as a model of its own."
_PROMPT_SETTINGS = ("prompt_template", "system_prompt", "chat_template", "chat_template_kwargs")
_ROWS_AT_ONCE = 1024


def find_adapter(root: Folder, path: str, only_in_repo: bool = False) -> Folder:
    """Return the adapter's folder. `path` is a folder of the served repo, any other folder, or a Hub id.

    A Hub id may end in @revision. With `only_in_repo`, only a folder of the served repo is accepted.
    """
    inside = root / path
    if not Path(path).is_absolute() and (inside.files or inside.folders):
        if only_in_repo and not inside.path.resolve().is_relative_to(root.path.resolve()):
            raise LoadError(f"{inside} leads out of the repo, where its own {FILE_NAME} may not go. Copy it in.")
        return find_model(inside, None, [])
    if only_in_repo:
        raise LoadError(f"{root} has no folder {path}, and its own {FILE_NAME} may name only its own folders.")
    return _found(open_repo(path))


def find_on_hub(path: str) -> Folder:
    from handrail.repo.hub import open_on_hub

    if not (parts := ID_AND_REVISION.fullmatch(path)):
        raise LoadError(f"{brief(path)} is no Hub id such as owner/name or owner/name@revision.")
    return _found(open_on_hub(parts[1], parts[2] or "main"))


def _found(repo: Repo) -> Folder:
    return find_model(Folder(repo), None, [])


class AdapterReader:
    """Reads named adapters, and checks that each can share one served checkpoint."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._good_tokenizers: set[bytes] = set()  # by digest, as the adapters of one trainer all bring the same
        self._tokenizers: dict[str, Any] = {}  # by the files that decide them, with one copy of those that split alike
        self.bases = BaseMatcher(checkpoint.files.base, checkpoint.layout, checkpoint.settings.trust_remote_code)

    def read(self, folder: Folder) -> NamedAdapter:
        """Return the adapter in `folder`. Raise LoadError if it needs its own weights, tokens or prompts."""
        served, base = self._checkpoint, str(self._checkpoint.files.base)
        self._check_base_is_bare()
        if not adapter_file(folder):
            raise LoadError(f"{folder} holds a whole model, and no adapter_model.safetensors. {_ALONE}")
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
            self.bases.check(folder, config)
        places = [place for place in own_places(folder) if place not in served.files.places]
        self._check_tokenizer(places)
        self._check_prompts(places)
        return NamedAdapter(folder, adapter, self._eos_tokens(places), self._own_tokenizer(folder, places))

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

    def _own_tokenizer(self, folder: Folder, own: list[Folder]) -> Any:
        """Return the tokenizer that the adapter would get as a model of its own, or None if the served one will do."""
        served = self._checkpoint
        if any(has_vocabulary(place) and "tokenizer.json" not in place for place in own):
            return None  # only the installed transformers could read it, which need not be the one that trained it
        places = [*own_places(folder), *own_places(served.files.base), *served.files.places]
        files = [it.file(name) for it in own_places(folder) for name in ("tokenizer.json", SETTINGS) if name in it]
        key = f"{trained_under(places)} {[hashlib.sha256(read_start(file)).hexdigest() for file in files]}"
        if key not in self._tokenizers:
            tokenizer = load_tokenizer(places, served.config, served.settings.trust_remote_code, [])
            tokenizer.chat_template = served.tokenizer.chat_template
            known = dict.fromkeys((served.tokenizer, *self._tokenizers.values()))
            self._tokenizers[key] = next((each for each in known if splits_alike(each, tokenizer)), tokenizer)
        return None if self._tokenizers[key] is served.tokenizer else self._tokenizers[key]

    def _check_prompts(self, places: list[Folder]) -> None:
        """Raise LoadError if the adapter has another chat template or other prompt settings than the server."""
        settings, ours = self._checkpoint.settings, self._checkpoint.tokenizer.chat_template
        theirs = next(filter(None, map(chat_template_in, places)), None)
        known = map(_templates, (ours, *processor_templates(self._checkpoint.files.places)))
        if theirs and not settings.chat_template and _templates(theirs) not in known:
            raise LoadError(
                f"{places[0]} cannot share a base, as it has another chat template. Set chat_template to the one that "
                f"all adapters are to use. Or: {_ALONE}"
            )
        if home := next((place for place in places if FILE_NAME in place), None):
            own = SettingsSources.empty().with_file(home.file(FILE_NAME)).resolve()
            given = own.model_fields_set.intersection(_PROMPT_SETTINGS)
            if other := [name for name in given if getattr(own, name) != getattr(settings, name)]:
                raise LoadError(
                    f"{home} cannot share a base, as its {FILE_NAME} has another {some(other)}. Give the server the "
                    f"same. Or: {_ALONE}"
                )

    def _eos_tokens(self, places: list[Folder]) -> frozenset[int]:
        def first(file: str, key: str) -> Any:
            return next((place.json(file).get(key) for place in places if file in place), None)

        token, ids = first(SETTINGS, "eos_token"), first("generation_config.json", "eos_token_id")
        token = token.get("content") if isinstance(token, dict) else token
        named = self._checkpoint.tokenizer.convert_tokens_to_ids(token) if isinstance(token, str) else None
        return frozenset(each for each in (named, *(ids if isinstance(ids, list) else [ids])) if isinstance(each, int))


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


def _templates(template: str | dict[str, str] | None) -> dict[str, str]:
    named = template if isinstance(template, dict) else {"default": template or ""}
    return {name: text.replace("\r\n", "\n").strip() for name, text in named.items()}
