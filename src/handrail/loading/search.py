"""Which folder of a repo holds the model, and which of its files hold the weights."""

import re
from pathlib import PurePosixPath

from handrail.core.errors import LoadError
from handrail.loading.files import some
from handrail.loading.repo import Folder

MAX_DEPTH = 4
_FULL = re.compile(r"(model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")
_ADAPTER = ("adapter_model.safetensors", "adapter_model.bin")
_STEP = re.compile(r"checkpoint[-_](\d+)")
# Formats that hold weights which Handrail does not read, by a pattern for a file or folder name.
_OTHER_FORMATS = {
    r".*\.gguf": "GGUF is for llama.cpp. Upload the model as save_pretrained writes it.",
    r".*\.(onnx|h5|msgpack|ckpt|pth|pt)|consolidated.*": "Upload the model as save_pretrained writes it.",
    r"global_step\d+": "That is a DeepSpeed checkpoint. Run its zero_to_fp32.py, and upload the result.",
    r"pytorch_model_fsdp.*|.*\.distcp": "That is an FSDP checkpoint. Run `accelerate merge-weights` on it.",
    r".*\.(zip|tar|gz|tgz)": "Unpack the archive.",
    r".*\.(safetensors|bin)": "Name the weights model.safetensors, or adapter_model.safetensors for an adapter.",
}
# A trainer's state, and a bundle's code.
_NOT_WEIGHTS = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state.*)\.\w+|handrail\.zip")


def has_full_weights(folder: Folder) -> bool:
    return any(_FULL.fullmatch(name) for name in folder.files)


def adapter_file(folder: Folder) -> str | None:
    return next((name for name in _ADAPTER if name in folder), None)


def find_model(root: Folder, subfolder: str | None, notes: list[str]) -> Folder:
    """A folder with weights wins over those below it, and the highest checkpoint-N over its siblings."""
    start = _named(root, subfolder) if subfolder else root
    found = _candidates(start, MAX_DEPTH)
    if not found:
        raise _no_weights(start)
    if len(found) > 1:
        names = [str(folder.inside) for folder in found]
        raise LoadError(f"{root} holds several models: {some(names, 12)}. Set subfolder to the one to serve.")
    folder = found[0]
    if not _has_weights(folder):
        raise LoadError(f"{_no_weights(folder)} To serve an earlier checkpoint, set subfolder.")
    if folder != start:
        notes.append(f"Found the model in {folder.inside}.")
    if adapters := [f.inside.name for f in folder.folders if adapter_file(f) and not _STEP.fullmatch(f.inside.name)]:
        notes.append(f"The adapter in {some(adapters)} is not applied. To serve it, set subfolder.")
    return folder


def _named(root: Folder, subfolder: str) -> Folder:
    folder = root
    for part in PurePosixPath(subfolder.replace("\\", "/").strip("/")).parts:
        if part not in folder.repo.entries(folder.inside)[1]:
            known = some(str(found.inside) for found in _candidates(root, MAX_DEPTH))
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
    steps = {child: int(step[1]) for child in folder.folders if (step := _STEP.fullmatch(child.inside.name))}
    found = [each for child in folder.folders if child not in steps for each in _candidates(child, depth - 1)]
    if steps:
        # The last step counts even without weights: serving an earlier one unasked would be a guess.
        last = max(steps, key=steps.__getitem__)
        found += _candidates(last, depth - 1) or ([] if found and len(steps) == 1 else [last])
    return found


def _no_weights(folder: Folder) -> LoadError:
    wanted = "adapter_model.safetensors" if "adapter_config.json" in folder else "model.safetensors"
    names = sorted(folder.files | {child.inside.name for child in folder.folders})
    for pattern, fix in _OTHER_FORMATS.items():
        if other := [name for name in names if re.fullmatch(pattern, name) and not _NOT_WEIGHTS.fullmatch(name)]:
            return LoadError(f"{folder} has no weights in a file such as {wanted}, only {some(other)}. {fix}")
    return LoadError(f"{folder} has no weights in a file such as {wanted}. Upload all that save_pretrained wrote.")


def weight_files(folder: Folder, notes: list[str]) -> list[str]:
    """The files of a full model. Safetensors win over pickles, as in transformers."""
    for kind in ("safetensors", "bin"):
        names = sorted(name for name in folder.files if (found := _FULL.fullmatch(name)) and found[3] == kind)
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
