"""An adapter that shares a served base with others: found, read, and refused unless it needs nothing else."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from handrail.core.errors import LoadError
from handrail.core.settings import FILE_NAME, SettingsSources
from handrail.core.validation import brief
from handrail.loading.adapter import Adapter, check_lora, read_adapter
from handrail.loading.adapter_config import FILE, AdapterConfig, read_adapter_config
from handrail.loading.find import (
    ID_AND_REVISION,
    adapter_file,
    find_model,
    has_full_weights,
    open_repo,
    own_places,
    weight_files,
)
from handrail.loading.repo import Folder, Repo, read_start, some
from handrail.loading.tensor_files import Stored, as_float32
from handrail.loading.tokenizer import chat_template_in, processor_templates
from handrail.loading.weights import Weights, read_headers

if TYPE_CHECKING:
    from handrail.loading.checkpoint import Checkpoint

_ALONE = "Serve it as a model of its own."
_PROMPT_SETTINGS = ("prompt_template", "system_prompt", "chat_template", "chat_template_kwargs")
_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class NamedAdapter:
    folder: Folder
    adapter: Adapter
    eos_tokens: frozenset[int]  # those that its own files name


def find_adapter(root: Folder, path: str, only_in_repo: bool = False) -> Folder:
    """A folder of the served repo, any other folder, or a Hub id, which may end in @revision."""
    inside = root / path
    if not Path(path).is_absolute() and (inside.files or inside.folders):
        if only_in_repo and not inside.path.resolve().is_relative_to(root.path.resolve()):
            raise LoadError(f"{inside} leads out of the repo, where its own {FILE_NAME} may not go. Copy it in.")
        return find_model(inside, None, [])
    if only_in_repo:
        raise LoadError(f"{root} has no folder {path}, and its own {FILE_NAME} may name only its own folders.")
    return _found(open_repo(path))


def find_on_hub(path: str) -> Folder:
    from handrail.loading.hub import open_on_hub

    if not (parts := ID_AND_REVISION.fullmatch(path)):
        raise LoadError(f"{brief(path)} is no Hub id such as owner/name or owner/name@revision.")
    return _found(open_on_hub(parts[1], parts[2] or "main"))


def _found(repo: Repo) -> Folder:
    return find_model(Folder(repo), None, [])


class AdapterReader:
    """For one served checkpoint."""

    def __init__(self, checkpoint: "Checkpoint") -> None:
        self._checkpoint = checkpoint
        self._good_tokenizers: set[bytes] = set()  # by digest, as the adapters of one trainer all bring the same

    def read(self, folder: Folder) -> NamedAdapter:
        served, base = self._checkpoint, str(self._checkpoint.files.base)
        self._check_base_is_bare()
        if not adapter_file(folder):
            raise LoadError(f"{folder} holds a whole model, and no adapter_model.safetensors. {_ALONE}")
        config = read_adapter_config(folder)
        if served.classifier or config.task_type == "SEQ_CLS":
            raise LoadError(f"{folder} cannot share a base, as a classifier has one head and its labels. {_ALONE}")
        adapter, whole = read_adapter(folder, config, base, served.layout, [])
        if own := [name for name, stored in whole.items() if not _same(stored, served.weights.stored.get(name))]:
            raise LoadError(f"{folder} cannot share a base, as it has its own {some(own)}. {_ALONE}")
        if adapter is None and served.tower:  # it adapts only the vision tower
            adapter = Adapter(folder.file(adapter_file(folder) or ""), base, config, Weights({}), None)
        elif adapter is None or not adapter.plain:
            reason = adapter.reason if adapter else "it adapts no layer that is served"
            raise LoadError(f"{folder} cannot share a base, as {reason}. {_ALONE}")
        else:
            check_lora(adapter, served.layout)
        if broken := [
            name for name in adapter.weights if not np.isfinite(as_float32(adapter.weights.read(name))).all()
        ]:
            raise LoadError(f"{folder} has NaN or infinite values in {some(broken, 2)}. Its training has diverged.")
        self._check_base(folder, config)
        places = [place for place in own_places(folder) if place not in served.files.places]
        self._check_tokenizer(places)
        self._check_prompts(places)
        return NamedAdapter(folder, adapter, self._eos_tokens(places))

    def _check_base_is_bare(self) -> None:
        served = self._checkpoint
        changes_tensors = any(file.name.startswith("adapter_model") for file in served.weights.files)
        if changes_tensors or (served.adapter and not served.adapter.plain):
            raise LoadError(
                f"{served.name} is an adapter that changes its base, so no other can share that. Serve the base, "
                f"{served.files.base}."
            )

    def _check_base(self, folder: Folder, config: AdapterConfig) -> None:
        """Another base of the same shapes would load without a fault, and answer wrongly. Not every name tells."""
        base, named = self._checkpoint.files.base, config.base_model_name_or_path or ""
        if self._checkpoint.settings.base_model or not named:
            return
        if os.path.isdir(named):  # noqa: PTH112
            theirs = Folder(open_repo(named))
            comparable = has_full_weights(theirs) and base.repo.revision is None and not theirs.path.samefile(base.path)
            differs = comparable and _digest(theirs) != _digest(base)
        else:
            on_hub = base.repo.revision is not None and bool(ID_AND_REVISION.fullmatch(named))
            differs = on_hub and _model_name(named) != _model_name(base.repo.name)
        if differs:
            raise LoadError(
                f"{folder} was trained on {named}, by its {FILE}, and the base here is {base}. Serve that base, or if "
                f"the two are one model, set base_model to {base}."
            )

    def _check_tokenizer(self, places: list[Folder]) -> None:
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

    def _check_prompts(self, places: list[Folder]) -> None:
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

        token, ids = first("tokenizer_config.json", "eos_token"), first("generation_config.json", "eos_token_id")
        token = token.get("content") if isinstance(token, dict) else token
        named = self._checkpoint.tokenizer.convert_tokens_to_ids(token) if isinstance(token, str) else None
        return frozenset(each for each in (named, *(ids if isinstance(ids, list) else [ids])) if isinstance(each, int))


def _same(copy: Stored, original: Stored | None) -> bool:
    """peft saves the embeddings beside an adapter that targets them, trained or not, in the type that it trained in."""
    if original is None or copy.shape != original.shape:
        return False
    rows = range(copy.shape[0])
    parts = (rows[start : start + _ROWS_AT_ONCE] for start in rows[::_ROWS_AT_ONCE])
    rounding = 0.0 if copy.dtype in ("float32", original.dtype) else 2.0**-8
    return all(
        np.allclose(as_float32(copy.read(part)), as_float32(original.read(part)), rounding, rounding * 1e-4)
        for part in parts
    )


def _digest(folder: Folder) -> str:
    return Weights(read_headers(folder, weight_files(folder, []))[0]).digest(sampled=True)


def _model_name(hub_id: str) -> str:
    """Without its owner, and without what the usual mirrors add for training in 4 bits."""
    return hub_id.rpartition("/")[2].casefold().removesuffix("-bnb-4bit").removesuffix("-unsloth").removeprefix("meta-")


def _templates(template: str | dict[str, str] | None) -> dict[str, str]:
    named = template if isinstance(template, dict) else {"default": template or ""}
    return {name: text.replace("\r\n", "\n").strip() for name, text in named.items()}
