"""LLaMA-Factory, whose YAML file names a template and whose dataset_info.json names the columns that it reads."""

from functools import partial
from pathlib import Path

from pydantic import BaseModel

from handrail.check.training.trainers.base import Trainer
from handrail.check.training.trainers.markups import named_template
from handrail.core.json_values import Json
from handrail.repo.folder import read_json

NAME, _INDEX = "LLaMA-Factory", "dataset_info.json"
# The usual name of the column for each of the index's keys.
_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output", "messages": "conversations"}


class _Arguments(BaseModel):
    stage: str | None = None
    template: str | None = None
    default_system: str | None = None
    enable_thinking: bool | None = True
    dataset_dir: str = "data"


class _Entry(BaseModel):
    columns: dict[str, str | None] | None = None


def read(values: Json, data: str) -> Trainer:
    arguments = _Arguments.model_validate(values)
    entry = _entry_for(Path(data), Path(arguments.dataset_dir))
    if arguments.stage == "pt":  # further pre-training, on texts
        return Trainer(NAME, appends_eos=True, doubles_bos=False)
    named = named_template(NAME, arguments.template)
    return Trainer(
        NAME,
        convert=partial(_converted, entry),
        formats_columns=True,
        template=named.markup,
        system_prompt=named.default_system if arguments.default_system is None else arguments.default_system,
        learns_empty_thought=bool(arguments.enable_thinking),
        appends_eos=True,
        splits_reply=True,
        splits_markup=True,
        warnings=named.warnings,
    )


def _entry_for(data: Path, dataset_dir: Path) -> _Entry | None:
    """Return what the index says of this file. The index is looked for beside the file, and then in `dataset_dir`."""
    for index in filter(Path.is_file, (data.parent / _INDEX, dataset_dir / _INDEX)):
        for entry in read_json(index).values():
            name = entry.get("file_name") if isinstance(entry, dict) else None
            if isinstance(name, str) and (index.parent / name).resolve() == data.resolve():
                return _Entry.model_validate(entry)
    return None


def _converted(entry: _Entry | None, row: Json) -> Json:
    """Return the columns that the index names. LLaMA-Factory ignores the others, even one that is called `system`."""
    if entry is None:
        is_pair = isinstance(row.get("prompt"), str)
        names = {"prompt": "instruction", "completion": "output"} if is_pair else {}
        return {names.get(name, name): value for name, value in row.items()}
    columns = _COLUMNS if entry.columns is None else entry.columns
    return {_COLUMNS.get(key, key): row[name] for key, name in columns.items() if name and name in row}
