"""The models to compare: MODEL, and what each `--against` names. All are opened and planned before any is loaded."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from handrail.batch.model import without_settings_warnings
from handrail.batch.spec import JobSpec
from handrail.checkpoint.checkpoint import Checkpoint
from handrail.checkpoint.run_settings import settings_home
from handrail.core.classifier import Classifier
from handrail.core.errors import BatchError, LoadError, suggest
from handrail.core.settings import ServerSettings, Settings
from handrail.core.settings_format import FILE_NAME
from handrail.core.settings_sources import value_from_text
from handrail.core.validation import brief
from handrail.data.rows import ADAPTER, MODEL, Row
from handrail.handler.opening import ModelWithHandler
from handrail.repo.folder import Folder, LocalRepo, some
from handrail.repo.locate import find_repo
from handrail.repo.weight_files import adapter_file
from handrail.service.assembly import plan_for

# The settings that choose among MODEL's own files, and so are not passed on to another model.
_FILE_SETTINGS = frozenset({"subfolder", "use_adapter", "adapters", "served_name", "draft_model"})
_KINDS = "a folder, a Hub id, a URL, a folder inside MODEL, an adapter's name, base, int8, int4 or SETTING=VALUE"


@dataclass(frozen=True, slots=True)
class Candidate:
    """One model to evaluate, with the job that loads it and the adapter that answers."""

    name: str
    job_spec: JobSpec
    adapter_id: str | None  # the adapter for every row. None leaves the choice to each row, and "" means no adapter.
    classifier: Classifier | None
    eos_token_id: int | None
    callers_format: bool  # the settings say that callers send prompts with their markup
    stands_in_for: frozenset[str] = frozenset()  # names of MODEL and its adapters; this model answers their rows itself
    is_server: bool = False

    def ask(self, row: Row) -> Row:
        """Return the row with its `adapter_id` replaced or removed, as this model needs it."""
        if self.adapter_id is None and row.adapter_id not in self.stands_in_for:
            return row
        payload = _without(row.payload, {ADAPTER, MODEL})
        if isinstance(payload.get("parameters"), dict):
            payload["parameters"] = _without(payload["parameters"], {ADAPTER})
        return replace(row, payload=payload | ({ADAPTER: self.adapter_id} if self.adapter_id else {}))


def find_candidates(job_spec: JobSpec, adapter_id: str | None, against: Sequence[str]) -> list[Candidate]:
    checkpoint = _open(job_spec)
    if adapter_id and adapter_id not in checkpoint.adapters:
        known = suggest(adapter_id, checkpoint.adapters) or f" It names {some(checkpoint.adapters) or 'none'}."
        raise BatchError(f"--adapter-id is {brief(adapter_id)}, which the setting `adapters` lacks.{known}")
    found = checkpoint.files.folder
    name = adapter_id or (str(found) if found.inside.parts else job_spec.model)
    candidates = [_candidate(name, job_spec, adapter_id, checkpoint)]
    for spec in dict.fromkeys(against):
        try:
            candidates += _against(spec, candidates[0], checkpoint)
        except LoadError as error:
            raise BatchError(f"--against {spec}: {error}") from error
    for other in candidates:
        if (other.classifier and other.classifier.labels) != (checkpoint.classifier and checkpoint.classifier.labels):
            raise BatchError(f"--against {other.name}: one of the two is a classifier, and the other lacks its labels.")
    return with_unique_names(candidates)


def with_unique_names(candidates: list[Candidate]) -> list[Candidate]:
    seen: Counter[str] = Counter()
    for place, each in enumerate(candidates):  # MODEL may be a folder called base
        seen[each.name] += 1
        candidates[place] = replace(each, name=f"{each.name} ({seen[each.name]})") if seen[each.name] > 1 else each
    return candidates


def _against(spec: str, first: Candidate, served: Checkpoint) -> Iterator[Candidate]:
    """Yield the models that one `--against` value names. `first` and `served` are MODEL's candidate and checkpoint."""
    job_spec, root = first.job_spec, Folder(served.files.folder.repo)
    setting, is_setting, value = spec.partition("=")
    setting = setting.replace("-", "_")
    if spec in served.adapters:
        yield _candidate(spec, job_spec, spec, served)
    elif spec == "base" and served.files.adapter_config:  # this wins over a folder that is named base
        yield _base(first, served)
    elif folders := _subfolders(root, spec):
        for folder in folders:
            if folder != served.files.folder or len(folders) == 1:
                flags = {**job_spec.settings, "subfolder": str(folder.inside), "adapters": {}}
                yield _other_model(str(folder.inside), replace(job_spec, settings=flags), first, served)
    elif _local_folder(spec):
        yield _outside_model(spec, spec, first, served)
    elif spec == "base":
        yield _base(first, served)
    elif spec in ("int8", "int4") or (is_setting and setting in Settings.model_fields):
        change = {setting: value_from_text(setting, value)} if is_setting else {"quantize": spec}
        changed = replace(job_spec, settings={**job_spec.settings, **change})
        opened = _open(changed)
        if first.adapter_id and is_setting:
            _check_reaches_adapter(opened, first.adapter_id, setting)
        yield _candidate(spec, changed, first.adapter_id, opened)
    elif "/" in spec:
        yield _outside_model(spec, spec, first, served)
    else:
        names = [*served.adapters, *(folder.inside.name for folder in root.folders), "base", "int8", "int4"]
        raise LoadError(f"It should be {_KINDS}.{suggest(setting, Settings.model_fields if is_setting else names)}")


def _check_reaches_adapter(opened: Checkpoint, adapter: str, setting: str) -> None:
    """Raise LoadError if the adapter's own files overrule the setting, as it would then be compared with itself."""
    if getattr(opened.adapters[adapter].settings, setting) != getattr(opened.settings, setting):
        folder = opened.adapters[adapter].folder
        raise LoadError(f"The adapter {adapter} has its own {setting}, which wins. Give {folder} as the model instead.")


def _local_folder(spec: str) -> Path | None:
    try:
        return path.resolve() if (path := Path(spec).expanduser()).is_dir() else None
    except (OSError, RuntimeError):  # the name is too long, or has the ~ of an unknown user
        return None


def _subfolders(root: Folder, spec: str) -> list[Folder]:
    """Return the folders inside MODEL that `spec` names, which share MODEL's settings and tokenizer.

    A pattern such as `checkpoint-*` may match several, which are sorted by their step numbers.
    """
    if path := _local_folder(spec):
        shares = root.path.resolve() in path.parents and not (path / FILE_NAME).exists()
        return [root / path.relative_to(root.path.resolve()).as_posix()] if shares else []
    folders = [root]
    for part in spec.rstrip("/").split("/"):
        folders = [each for folder in folders for each in folder.folders if fnmatchcase(each.inside.name, part)]
    return sorted(folders, key=lambda folder: (len(str(folder)), str(folder)))


def _outside_model(name: str, model: str, first: Candidate, served: Checkpoint, **own: Any) -> Candidate:
    """Return the candidate for a model outside MODEL's folder, with `own` as extra settings.

    It inherits MODEL's settings if `own` is given or it has no handrail.toml. Otherwise the comparison would measure a
    difference in prompts, and not in models.
    """
    flags = dict(first.job_spec.settings)
    if own or settings_home(find_repo(model)) is None:
        settings = served.settings
        flags = settings.model_dump(include=settings.model_fields_set - ServerSettings.model_fields.keys())
        if flags.get("temperature"):  # as an argument, a temperature would turn sampling on
            flags.setdefault("do_sample", False)
        if settings.base_model and isinstance(served.files.base.repo, LocalRepo):
            flags["base_model"] = str(served.files.base.path)
    job_spec = replace(first.job_spec, model=model, settings=_without(flags, _FILE_SETTINGS) | own)
    return _other_model(name, job_spec, first, served)


def _base(first: Candidate, served: Checkpoint) -> Candidate:
    base, template = served.files.base, served.settings.chat_template or served.tokenizer.chat_template
    if not served.files.adapter_config:
        if not (first.adapter_id or first.job_spec.source.adapter_ids):
            raise LoadError(f"{first.name} is no adapter, so its files name no base. Give the base's folder or Hub id.")
        return _candidate("base", first.job_spec, "", served)
    own: dict[str, Any] = {
        "subfolder": str(base.inside),
        "use_adapter": False if adapter_file(base) else None,
        "adapters": {},
        "base_model": None,
        # Training often adds a template that the base lacks.
        "chat_template": template if isinstance(template, str) else None,
    }
    if base.repo.revision != find_repo(base.repo.name).repo.revision:
        raise LoadError(f"The base is an earlier revision of {base.repo.name}. Download it, and give its folder.")
    return _outside_model("base", base.repo.name, first, served, **own)


def _other_model(name: str, job_spec: JobSpec, first: Candidate, served: Checkpoint) -> Candidate:
    """Open another model, and return a candidate that gets the same rows as MODEL.

    If it has no adapters, it answers the rows that name MODEL's adapters itself. A row with a name that MODEL refuses
    keeps that name, so that both models are held to the same rows.
    """
    opened = _open(job_spec)
    if first.adapter_id:
        return _candidate(name, job_spec, first.adapter_id if first.adapter_id in opened.adapters else "", opened)
    names = () if opened.adapters else (*served.adapters, served.name, served.settings.served_name or served.name)
    return replace(_candidate(name, job_spec, None, opened), stands_in_for=frozenset(names))


def _open(job_spec: JobSpec) -> Checkpoint:
    with without_settings_warnings():
        checkpoint = ModelWithHandler(job_spec.model, job_spec.settings, job_spec.handler).open_checkpoint()
    plan_for(checkpoint)
    return checkpoint


def _candidate(name: str, job_spec: JobSpec, adapter_id: str | None, opened: Checkpoint) -> Candidate:
    """Return the candidate that `opened` is, or its adapter `adapter_id`, whose settings say how the rows are read."""
    version = opened.adapters.get(adapter_id or "") or opened
    choices = {name: each.settings for name, each in opened.adapters.items() if adapter_id is None}
    mapping = job_spec.source.mapping.for_model(version.settings, choices, job_spec.source.mapping.classifies)
    job_spec = replace(job_spec, source=replace(job_spec.source, mapping=mapping))
    callers_format = version.settings.prompt_format == "raw"
    return Candidate(name, job_spec, adapter_id, opened.classifier, version.tokenizer.eos_token_id, callers_format)


def _without(values: Mapping[str, Any], names: frozenset[str] | set[str]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in names}
