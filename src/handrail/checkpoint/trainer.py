"""Reads what a trainer's own files say about how the model is to be served."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from handrail.checkpoint.places import own_places
from handrail.core.errors import LoadError
from handrail.repo.folder import Folder, read_start, read_text
from handrail.repo.weight_files import value_head_file

ARGUMENTS = "args.json"
# ms-swift writes the first two (the second before version 3), and LLaMA-Factory's web interface the others.
ARGUMENT_FILES = (ARGUMENTS, "sft_args.json", "training_args.yaml", "llamaboard_config.yaml")
_TRAINERS_KEYS = {"template", "template_type", "swift_version", "model"}  # other programs write an args.json too
_SYSTEM_PROMPT_KEYS = ("system", "default_system")
_STAGE_KEYS = ("rlhf_type", "stage", "train.training_stage")
_REWARD_STAGES = ("rm", "Reward Modeling")
_HAS_A_KEY = re.compile(rf'\b({"|".join((*_SYSTEM_PROMPT_KEYS, *_STAGE_KEYS))})"?\s*:'.encode())


@dataclass(frozen=True)
class TrainerRecord:
    """The facts from a trainer's arguments that affect serving."""

    system_prompt: str | None = None
    is_reward_model: bool = False

    def as_file(self) -> bytes | None:
        """Return an args.json with only these facts, or None if there are none.

        The trainer's own file is not fit to upload, as it may hold access tokens and private paths.
        """
        values = {"template": None, "system": self.system_prompt, "rlhf_type": "rm" if self.is_reward_model else None}
        return None if self == TrainerRecord() else json.dumps(values, indent=2).encode() + b"\n"


def read_trainer_record(folder: Folder) -> TrainerRecord:
    """Read the trainer's arguments from the model's folder, or else from the nearest parent folder that has any."""
    found = ([_read(place, name) for name in ARGUMENT_FILES if name in place] for place in own_places(folder))
    arguments = next(filter(any, found), [])
    prompts = (
        each.get(key)
        for each in arguments
        if each.keys() & _TRAINERS_KEYS and each.get("use_chat_template") is not False
        for key in _SYSTEM_PROMPT_KEYS
    )
    stages = [each[key] for each in arguments for key in _STAGE_KEYS if each.get(key)]
    return TrainerRecord(
        system_prompt=next((prompt for prompt in prompts if prompt and isinstance(prompt, str)), None),
        is_reward_model=any(stage in _REWARD_STAGES for stage in stages) if stages else _ranked_pairs(folder),
    )


def empty_file_notes(folder: Folder) -> list[str]:
    """Return a note for each file of arguments that is empty, as after a copy that was cut short."""
    files = ((place, name) for place in own_places(folder) for name in ARGUMENT_FILES if name in place)
    return [
        f"{place}/{name} is empty. If the model was trained with a system prompt, restore it or set system_prompt."
        for place, name in files
        if not read_start(place.file(name)).strip()
    ]


def _read(folder: Folder, name: str) -> dict[str, Any]:
    """Return the values in a file of arguments, or an empty dict if it has none of the keys that matter here.

    Such a file is not parsed at all, so that another program's broken file cannot stop the load.
    """
    if not _HAS_A_KEY.search(read_start(folder.file(name)).replace(b"\0", b"")):  # UTF-16 pads ASCII with zeros
        return {}
    if name.endswith(".json"):
        return folder.json(name)
    import yaml  # here, because few models have such a file

    try:
        values = yaml.load(read_text(folder.file(name)), yaml.BaseLoader)  # it builds only strings, lists and dicts
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).split())[:200]
        raise LoadError(f"{folder}/{name} is not valid YAML: {cause}. Correct it, or delete it.") from None
    return {key: value for key, value in values.items() if value != "null"} if isinstance(values, dict) else {}


def _ranked_pairs(folder: Folder) -> bool:
    """Return whether the trainer's log shows that a model with a value head was trained as a reward model.

    LLaMA-Factory's command line saves no arguments, and both reward modelling and PPO leave a value head. Reward
    modelling logs the accuracy with which it ranks pairs, and PPO logs the rewards that it gets.
    """
    if not value_head_file(folder):
        return False
    history = None
    with suppress(LoadError):
        history = folder.json("trainer_state.json").get("log_history")
    keys = (
        {key for entry in history if isinstance(entry, dict) for key in entry} if isinstance(history, list) else set()
    )
    return "reward" not in keys and any(key.startswith("eval_") and key.endswith("_accuracy") for key in keys)
