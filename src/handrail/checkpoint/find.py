"""Which folder of a repo holds the model, which of its files hold the weights, and where an adapter's base is."""

import filecmp
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from handrail.checkpoint.adapter_config import FILE, AdapterConfig, read_adapter_config
from handrail.checkpoint.other_kinds import refuse_other_libraries
from handrail.core.errors import LoadError
from handrail.core.settings import Settings
from handrail.core.settings_format import FILE_NAME
from handrail.repo.folder import Folder, LocalRepo, Repo, read_start, some
from handrail.repo.weight_files import ADAPTER_WEIGHTS, FULL_WEIGHTS, TRAINER_STATE

MAX_DEPTH = 4
# `bundle` leaves this file in an adapter that it copies in, to which the folders above the copy do not belong.
COPY_MARK = "handrail_copy.txt"
_STEP = re.compile(r"checkpoint[-_](\d+)")
_INSIDE_A_RUN = re.compile(r"checkpoint[-_].+|(best|final|last)[-_]checkpoint")
_GGUF = (
    "this is GGUF, the format of llama.cpp and Ollama, which Handrail does not read. Give the model that it was "
    "converted from, or save the trained model with save_pretrained (in Unsloth, save_pretrained_merged)."
)
# Formats that hold weights which Handrail does not read, by a pattern for a file or folder name.
_OTHER_FORMATS = {
    r".*\.(onnx|h5|msgpack|ckpt|pth|pt)|consolidated.*": "Upload the model as save_pretrained writes it.",
    r"global_step\d+": "That is a DeepSpeed checkpoint. Run its zero_to_fp32.py, and upload the result.",
    r"pytorch_model_fsdp.*|.*\.distcp": "That is an FSDP checkpoint. Run `accelerate merge-weights` on it.",
    r".*\.(zip|tar|gz|tgz)": "Unpack the archive.",
    r".*\.(safetensors|bin)": "Name the weights model.safetensors, or adapter_model.safetensors for an adapter.",
}
_NOT_WEIGHTS = re.compile(rf"{TRAINER_STATE.pattern}|handrail\.zip")  # the second is a bundle's code
_STATE = "trainer_state.json"
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
ID_AND_REVISION = re.compile(r"(\w[\w.-]{0,95}/\w[\w.-]{0,95})(?:@(\w[\w-]{0,63}(?:[./][\w-]{1,63}){0,4}))?", re.ASCII)
_CACHE_PATH = re.compile(r".*/models--([\w.-]+?)--([\w.-]+)/snapshots/([0-9a-f]{40})/?")
_FIX = "Set base_model to the folder or Hub id of the model that it was trained on."


@dataclass(frozen=True)
class ModelFiles:
    folder: Folder  # of the full weights or, if there is one, of the adapter
    base: Folder  # of the full weights
    adapter_config: AdapterConfig | None

    @property
    def places(self) -> list[Folder]:
        """Where the model's other files may be, nearest first: its own folder, those above it, then its base's."""
        return [*own_places(self.folder), *(own_places(self.base) if self.adapter_config else ())]


def find_repo(path: str) -> Folder:
    if not (name := path or os.environ.get("HF_MODEL_DIR") or os.environ.get("HF_MODEL_ID")):
        raise LoadError("No model was named. Give a folder or a Hub id, or set HF_MODEL_DIR or HF_MODEL_ID.")
    return Folder(open_repo(name, os.environ.get("HF_REVISION")))


def find_other(root: Folder, name: str) -> Folder:
    """A second model that a setting names: in the repo, in another folder, or on the Hub."""
    return _inside(root, name) or _elsewhere(name, None, [])


def open_repo(name: str, revision: str | None = None) -> Repo:
    """A folder if there is one of that name, else a Hub id, in which @revision outweighs `revision`."""
    local = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    if os.path.isdir(local):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        return LocalRepo(name.rstrip("/") or name, local.absolute())
    if name.lower().endswith(".gguf") or _starts_as_gguf(local):
        raise LoadError(f"{name}: {_GGUF}")
    if os.path.isfile(local):  # noqa: PTH113
        raise LoadError(f"{name} is a file. Give the folder that holds the model: {local.parent}")
    if address := re.fullmatch(r"https://(?:huggingface|hf)\.co/([^/]+/[^/?#]+).*", name):
        raise LoadError(f"{name} is a web address. Give the Hub id: {address[1]}")
    if parts := ID_AND_REVISION.fullmatch(name):
        name, revision = parts[1], parts[2] or revision
    elif not _HUB_ID.fullmatch(name):
        raise LoadError(f"There is no folder {name}. Give a model's folder, or a Hub id such as owner/name.")
    from handrail.repo.hub import open_on_hub  # a folder is spared the import of an HTTP client

    return open_on_hub(name, revision or "main")


def _starts_as_gguf(file: Path) -> bool:
    """Ollama keeps its models in files without an ending."""
    with suppress(LoadError):
        return os.path.isfile(file) and read_start(file, 4) == b"GGUF"  # noqa: PTH113
    return False


def find_files(root: Folder, settings: Settings, notes: list[str]) -> ModelFiles:
    if not settings.subfolder and not has_full_weights(root):
        refuse_other_libraries(root)
    folder = find_model(root, settings.subfolder, notes, settings.adapters.values())
    refuse_other_libraries(folder)
    if folder != root and FILE_NAME in folder:
        if FILE_NAME not in root:
            raise LoadError(f"{folder}/{FILE_NAME} would not be read. Move it to the repo's root, or delete it.")
        notes.append(f"{folder}/{FILE_NAME} is not read: the one at the repo's root is.")
    if f"{FILE_NAME}.txt" in root:
        notes.append(f"{FILE_NAME}.txt is not read. Rename it to {FILE_NAME}.")
    if not _means_adapter(folder, settings, notes):
        return ModelFiles(folder, folder, None)
    config = read_adapter_config(folder)
    return ModelFiles(folder, _find_base(folder, config, settings, notes), config)


def has_full_weights(folder: Folder) -> bool:
    return any(FULL_WEIGHTS.fullmatch(name) for name in folder.files)


def adapter_file(folder: Folder) -> str | None:
    return next((name for name in ADAPTER_WEIGHTS if name in folder), None)


def find_model(root: Folder, subfolder: str | None, notes: list[str], named_adapters: Iterable[str] = ()) -> Folder:
    """A folder with weights wins over those below it, and the highest checkpoint-N over its siblings."""
    start = _named(root, subfolder) if subfolder else root
    found = _candidates(start, MAX_DEPTH)
    if not found:
        raise _no_weights(start)
    if len(found) > 1:
        names = [str(folder.inside) for folder in found]
        fix = "Set subfolder to the one to serve, or give its own folder."
        raise LoadError(f"{root} holds several models: {some(names, 12)}. {fix}")
    folder = found[0]
    if not _has_weights(folder):
        raise LoadError(f"{_no_weights(folder)} To serve an earlier checkpoint, set subfolder.")
    if folder != start:
        notes.append(f"Found the model in {folder.inside}.")
    named = {(root.path / name).resolve() for name in named_adapters}
    others = [each for each in folder.folders if adapter_file(each) and each.path.resolve() not in named]
    if adapters := [each.inside.name for each in others if not _STEP.fullmatch(each.inside.name)]:
        notes.append(f"The adapter in {some(adapters)} is not applied. To serve it, set subfolder.")
    return folder


def best_checkpoint_warning(served: Folder) -> str | None:
    """If the trainer's evaluations favoured another checkpoint. The latest state of the run has seen the most."""
    is_step = bool(served.inside.parts and _STEP.fullmatch(served.inside.name))
    run = Folder(served.repo, served.inside.parent) if is_step else served
    steps = sorted(_steps(run).items(), key=lambda step: -step[1])
    states = []
    for place in [run, *(folder for folder, _ in steps if _STATE in folder)][:2]:
        with suppress(LoadError):  # no answer depends on the file
            states.append(place.json(_STATE))
    state = max(states, key=lambda each: step if isinstance(step := each.get("global_step"), int) else -1, default={})
    name = PurePosixPath(str(state.get("best_model_checkpoint")).replace("\\", "/")).name
    if not (best := _STEP.fullmatch(name)) or name == served.path.name:
        return None
    kept = _has_weights(run / name)
    if _STEP.fullmatch(served.path.name):
        fact = f"{served.path.name} is served"
    elif int(best[1]) == state.get("global_step"):
        return None
    elif kept and isinstance(served.repo, LocalRepo):
        if _same_weights(served, run / name):
            return None
        fact = "the weight files that are served differ from its own"
    else:
        fact = "the weights that are served are those only if training ran with load_best_model_at_end"
    metric = f" (best_metric {value:.4g})" if isinstance(value := state.get("best_metric"), int | float) else ""
    fix = f"Set subfolder to {run.inside / name}, or compare them with `handrail eval --against`."
    found = f"{_STATE} names {name} as the best checkpoint{metric}, and {fact}."
    return f"{found} {fix}" if kept else f"{found} {name} is not in this repo."


def _same_weights(one: Folder, other: Folder) -> bool:
    names = [name for name in one.files if name in ADAPTER_WEIGHTS or FULL_WEIGHTS.fullmatch(name)]
    return len(filecmp.cmpfiles(one.path, other.path, names, shallow=False)[0]) == len(names)


def _steps(folder: Folder) -> dict[Folder, int]:
    return {child: int(step[1]) for child in folder.folders if (step := _STEP.fullmatch(child.inside.name))}


def _named(root: Folder, subfolder: str) -> Folder:
    folder = root
    for part in PurePosixPath(subfolder.replace("\\", "/").strip("/")).parts:
        if part not in folder.repo.entries(folder.inside)[1]:
            known = some(
                str(found.inside) if found.inside.parts else "the root" for found in _candidates(root, MAX_DEPTH)
            )
            hint = f" There are models in: {known}." if known else ""
            raise LoadError(f"{root} has no folder {subfolder}. Correct the setting subfolder.{hint}")
        folder /= part
    return folder


def _has_weights(folder: Folder) -> bool:
    return has_full_weights(folder) or adapter_file(folder) is not None


def _candidates(folder: Folder, depth: int) -> list[Folder]:
    if _has_weights(folder):
        return [folder]
    if not depth:
        return []
    steps = _steps(folder)
    found = [each for child in folder.folders if child not in steps for each in _candidates(child, depth - 1)]
    if steps:
        # The last step counts even without weights: serving an earlier one unasked would be a guess.
        last = max(steps, key=steps.__getitem__)
        found += _candidates(last, depth - 1) or ([] if found and len(steps) == 1 else [last])
    return found


def _no_weights(folder: Folder) -> LoadError:
    wanted = "adapter_model.safetensors" if "adapter_config.json" in folder else "model.safetensors"
    # Repos of GGUF files often keep each quantisation in a folder of its own.
    if gguf := [name for each in (folder, *folder.folders) for name in each.files if name.lower().endswith(".gguf")]:
        return LoadError(f"{folder} has no weights in a file such as {wanted}, only {some(gguf, 2)}: {_GGUF}")
    names = sorted(folder.files | {child.inside.name for child in folder.folders})
    for pattern, fix in _OTHER_FORMATS.items():
        if other := [name for name in names if re.fullmatch(pattern, name) and not _NOT_WEIGHTS.fullmatch(name)]:
            return LoadError(f"{folder} has no weights in a file such as {wanted}, only {some(other)}. {fix}")
    return LoadError(f"{folder} has no weights in a file such as {wanted}. Upload all that save_pretrained wrote.")


def weight_files(folder: Folder, notes: list[str]) -> list[str]:
    """The files of a full model. Safetensors win over pickles, as in transformers."""
    for kind in ("safetensors", "bin"):
        names = sorted(name for name in folder.files if (found := FULL_WEIGHTS.fullmatch(name)) and found[3] == kind)
        single = next((name for name in names if name.endswith(kind) and "-of-" not in name), None)
        index = next((name for name in names if name.endswith(".json")), None)
        shards = [name for name in names if "-of-" in name]
        if single and shards:
            raise LoadError(
                f"{folder} holds both {single} and shards ({some(shards, 2)}), which come from different saves. "
                "Delete the older ones."
            )
        if single:
            return [single]
        if index:
            shards = _listed_shards(folder, index)
        elif shards:
            shards = _numbered_shards(folder, shards)
            notes.append("The shards have no index file, and were found by their names.")
        if missing := set(shards) - folder.files:
            raise LoadError(f"{folder} lacks {len(missing)} of its {len(shards)} shards: {some(missing)}. Upload them.")
        if shards:
            return shards
    raise _no_weights(folder)


def _listed_shards(folder: Folder, index: str) -> list[str]:
    places = folder.json(index).get("weight_map")
    if not isinstance(places, dict) or not places or not all(isinstance(name, str) for name in places.values()):
        raise LoadError(f"{folder}/{index} has no weight_map of tensors to files. Upload it again, or delete it.")
    return sorted(set(places.values()))


def _numbered_shards(folder: Folder, shards: list[str]) -> list[str]:
    series = {re.sub(r"-\d+-of-", "-{}-of-", name) for name in shards}
    if len(series) > 1:
        raise LoadError(f"{folder} holds shards from different saves ({some(shards)}). Delete the older ones.")
    number, total = re.findall(r"\d+", shards[0])
    first = min(1, int(number))
    return [min(series).format(str(first + n).zfill(len(number))) for n in range(min(int(total), 10_000))]


def _find_base(adapter: Folder, config: AdapterConfig, settings: Settings, notes: list[str]) -> Folder:
    name = settings.base_model or config.base_model_name_or_path
    if not name:
        raise LoadError(f"{adapter}/{FILE} names no base for the adapter. {_FIX}")
    try:
        folder = _inside(adapter, name) or _elsewhere(name, None if settings.base_model else config.revision, notes)
    except LoadError as error:
        source = "the setting base_model" if settings.base_model else f"{adapter}/{FILE}"
        raise LoadError(f"The adapter's base is {name}, by {source}, and cannot be opened. {error} {_FIX}") from error
    # Weights beside another adapter may or may not have it merged in. Beside this one, the operator has chosen.
    if not has_full_weights(folder) or (adapter_file(folder) and not settings.base_model):
        raise LoadError(f"The adapter's base, {name}, holds an adapter itself. {_FIX}")
    return folder


def _inside(adapter: Folder, name: str) -> Folder | None:
    """A relative name is first looked for in the repo, so that a repo can carry its base."""
    path = PurePosixPath(name)
    if path.is_absolute():
        return None
    return next((folder / name for folder in _lineage(adapter) if has_full_weights(folder / name)), None)


def _elsewhere(name: str, revision: str | None, notes: list[str]) -> Folder:
    try:
        repo = open_repo(name, revision)
    except LoadError:
        # A path into the trainer's download cache still says exactly which model it was.
        if not (cached := _CACHE_PATH.fullmatch(name.replace("\\", "/"))):
            raise
        repo = open_repo(f"{cached[1]}/{cached[2]}", cached[3])
        notes.append(f"The base was named by a path in another machine's cache. Using that commit of {repo.name}.")
    root = Folder(repo)
    return root if has_full_weights(root) else find_model(root, None, notes)


def _means_adapter(folder: Folder, settings: Settings, notes: list[str]) -> bool:
    file, full, choice = adapter_file(folder), has_full_weights(folder), settings.use_adapter
    if full and choice is None and (file or FILE in folder):
        raise LoadError(
            f"{folder} holds full weights beside an adapter ({file or FILE}), and either could be "
            "the trained model. Set use_adapter to false if the adapter is merged into those weights, or to true to "
            "apply it to its base."
        )
    if choice is not None and not (file if choice else full):
        lacks = "adapter_model.safetensors" if choice else "full weights"
        raise LoadError(
            f"use_adapter is {str(choice).lower()}, but {folder} has no {lacks}. Unset it, or set subfolder."
        )
    adapted = file is not None and choice is not False
    if settings.base_model and not adapted:
        notes.append("base_model is set, and has no effect: full weights are served, with no adapter.")
    return adapted


def own_places(folder: Folder) -> Iterator[Folder]:
    """A trainer leaves the tokenizer above its checkpoints. Files beside another model's weights are that model's."""
    for place in _lineage(folder):
        other = place != folder and (has_full_weights(place) or adapter_file(place))
        if not other or place == run_of(folder):
            yield place
        if COPY_MARK in place:
            return


def run_of(checkpoint: Folder) -> Folder | None:
    """Return the folder of the training run that holds a checkpoint. None if `checkpoint` is not named as one."""
    if checkpoint.inside.parts:
        return Folder(checkpoint.repo, checkpoint.inside.parent) if "checkpoint" in checkpoint.inside.name else None
    if checkpoint.repo.revision:  # the root of a Hub repo has nothing above it
        return None
    paths = (Path(os.path.normpath(checkpoint.path)), checkpoint.path.resolve())
    run = next((path.parent for path in paths if _INSIDE_A_RUN.fullmatch(path.name)), None)
    return Folder(LocalRepo(str(run), run)) if run else None


def _lineage(folder: Folder) -> Iterator[Folder]:
    """Yield a folder and those above it. If the model was given as run/checkpoint-N, they go on to the run."""
    yield from folder.lineage()
    if run := run_of(Folder(folder.repo)):
        yield run
        if run.path.name == "checkpoints":
            yield Folder(LocalRepo(str(run.path.parent), run.path.parent))
