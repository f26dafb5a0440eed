"""Reads a trainer's own files to learn how it formatted its rows. training_args.bin is a pickle, and is not read.

Each trainer with a config file has a module here. `markups` has the chat templates that such files choose by name.
"""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from packaging.version import Version
from pydantic import ValidationError

from handrail.check.training.trainers import axolotl, llama_factory, swift
from handrail.check.training.trainers.base import Trainer
from handrail.checkpoint.places import own_places
from handrail.checkpoint.trainer import ARGUMENT_FILES, read_trainer_record
from handrail.core.errors import HandrailError, InputError
from handrail.core.json_values import Json
from handrail.core.validation import first_problem
from handrail.repo.folder import Folder, read_json, read_start, read_text

__all__ = ["Trainer", "read_trainer"]

_FLAG, _CARD = "--trainer-config", "README.md"
_CONFIG_IN_CARD = re.compile(r"See axolotl config</summary>.*?```yaml\n(.*?)\n```\s*</details>", re.DOTALL)
_TRL_VERSION = re.compile(r"^- TRL: (\d{1,4}\.\d{1,4})", re.MULTILINE)
# The first versions of TRL that end a `text` with the EOS token, and that add no BOS to a text that has one.
_TRL_APPENDS_EOS, _TRL_KEEPS_ONE_BOS = Version("0.16"), Version("1.21")


def read_trainer(folder: Folder, data: str, config: Path | None) -> Trainer:
    """Return the trainer that made the model in `folder` from the rows at `data`.

    `config` is the file that it was run with. Its values outweigh those that the trainer saved beside the model.
    """
    places = list(own_places(folder))
    cards = "\n".join(read_start(it.file(_CARD)).decode(errors="replace") for it in places if _CARD in it)
    cards = cards.replace("\r\n", "\n")
    saved = [(it.file(name), name) for it in places for name in ARGUMENT_FILES if name in it]
    values, source = next(((found, file) for file, _ in saved if _is_config(found := _saved(file))), ({}, _CARD))
    if not values and (quoted := _CONFIG_IN_CARD.search(cards)):
        values = _parse_yaml(quoted[1], f"The axolotl config in {_CARD}")
    if config:
        if not _is_config(given := _read(config)):
            keys = "base_model (axolotl), model_name_or_path (LLaMA-Factory) or model (ms-swift)"
            raise InputError(_FLAG, f"{config} has no {keys}. Give the file that the trainer was run with.")
        values, source = values | given, config
    try:
        trainer = _from_config(values, data) or _from_cards(cards, data)
    except ValidationError as error:
        name, problem = first_problem(error)
        raise InputError(_FLAG if config else "--data", f"{name} in {source} {problem} Correct it.") from None
    if trainer.system_prompt is None:  # as in a bundle, whose args.json has only this
        return replace(trainer, system_prompt=read_trainer_record(folder).system_prompt)
    return trainer


def _is_config(values: Json) -> bool:
    return bool(values.keys() & {"base_model", "model_name_or_path", "model", "swift_version"})


def _from_config(values: Json, data: str) -> Trainer | None:
    if "base_model" in values and "datasets" in values:
        return axolotl.read(values, data)
    if "model_name_or_path" in values and values.keys() & {"stage", "template", "finetuning_type"}:
        return llama_factory.read(values, data)
    if "swift_version" in values or ("model" in values and values.keys() & {"template", "train_type", "tuner_type"}):
        return swift.read(values)
    return None


def _from_cards(cards: str, data: str) -> Trainer:
    """Return the trainer that the tags of the model cards name."""
    tags = set(re.findall(r"^- ([\w-]+)$", cards, re.MULTILINE))
    if "llama-factory" in tags:
        warning = f"LLaMA-Factory did not save its template and system prompt. Give its YAML file as {_FLAG}."
        return replace(llama_factory.read({}, data), warnings=(warning,))
    if "unsloth" in tags:
        return Trainer("Unsloth", appends_eos=False, doubles_bos=False)
    if found := _TRL_VERSION.search(cards):
        version = Version(found[1])
        return Trainer(
            f"TRL {version}", appends_eos=version >= _TRL_APPENDS_EOS, doubles_bos=version < _TRL_KEEPS_ONE_BOS
        )
    return Trainer("TRL", appends_eos=True) if "trl" in tags else Trainer()


def _saved(file: Path) -> Json:
    """Return the values of a file beside the model. Another program may have written it, so it need not be valid."""
    try:
        return _read(file)
    except HandrailError:
        return {}


def _read(file: Path) -> Json:
    if not file.is_file():
        raise InputError(_FLAG, f"{file} is not a file. Give the YAML or JSON file that the trainer was run with.")
    return read_json(file) if file.suffix.lower() == ".json" else _parse_yaml(read_text(file), str(file))


def _parse_yaml(text: str, name: str) -> Json:
    try:
        values: Any = yaml.safe_load(text)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(_FLAG, f"{name} is not valid YAML: {' '.join(str(error).split())[:200]}.") from None
    return values if isinstance(values, dict) else {}
