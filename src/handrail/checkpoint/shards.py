"""Lists the files that hold a model's full weights, and explains what is wrong if some or all are missing."""

import re

from handrail.core.errors import LoadError
from handrail.repo.folder import Folder, some
from handrail.repo.locate import GGUF_ADVICE
from handrail.repo.weight_files import FULL_WEIGHTS, TRAINER_STATE

# Formats that hold weights which Handrail does not read, by a pattern for a file or folder name.
_OTHER_FORMATS = {
    r".*\.(onnx|h5|msgpack|ckpt|pth|pt)|consolidated.*": "Upload the model as save_pretrained writes it.",
    r"global_step\d+": "That is a DeepSpeed checkpoint. Run its zero_to_fp32.py, and upload the result.",
    r"pytorch_model_fsdp.*|.*\.distcp": "That is an FSDP checkpoint. Run `accelerate merge-weights` on it.",
    r".*\.(zip|tar|gz|tgz)": "Unpack the archive.",
    r".*\.(safetensors|bin)": "Name the weights model.safetensors, or adapter_model.safetensors for an adapter.",
}
_NOT_WEIGHTS = re.compile(rf"{TRAINER_STATE.pattern}|handrail\.zip")  # handrail.zip is a bundle's code


def weight_files(folder: Folder, notes: list[str]) -> list[str]:
    """Return the names of the files that hold the full weights. Safetensors are preferred, as in transformers."""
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
    raise no_weights_error(folder)


def no_weights_error(folder: Folder) -> LoadError:
    """Return the error for a folder without weights, with advice for any other format that the folder holds."""
    wanted = "adapter_model.safetensors" if "adapter_config.json" in folder else "model.safetensors"
    # Repos of GGUF files often keep each quantisation in a folder of its own.
    if gguf := [name for each in (folder, *folder.folders) for name in each.files if name.lower().endswith(".gguf")]:
        return LoadError(f"{folder} has no weights in a file such as {wanted}, only {some(gguf, 2)}: {GGUF_ADVICE}")
    names = sorted(folder.files | {child.inside.name for child in folder.folders})
    for pattern, fix in _OTHER_FORMATS.items():
        if other := [name for name in names if re.fullmatch(pattern, name) and not _NOT_WEIGHTS.fullmatch(name)]:
            return LoadError(f"{folder} has no weights in a file such as {wanted}, only {some(other)}. {fix}")
    return LoadError(f"{folder} has no weights in a file such as {wanted}. Upload all that save_pretrained wrote.")


def _listed_shards(folder: Folder, index: str) -> list[str]:
    places = folder.json(index).get("weight_map")
    if not isinstance(places, dict) or not places or not all(isinstance(name, str) for name in places.values()):
        raise LoadError(f"{folder}/{index} has no weight_map of tensors to files. Upload it again, or delete it.")
    return sorted(set(places.values()))


def _numbered_shards(folder: Folder, shards: list[str]) -> list[str]:
    """Return the names of all the shards that should exist, going by the numbers in the names of `shards`."""
    series = {re.sub(r"-\d+-of-", "-{}-of-", name) for name in shards}
    if len(series) > 1:
        raise LoadError(f"{folder} holds shards from different saves ({some(shards)}). Delete the older ones.")
    number, total = re.findall(r"\d+", shards[0])
    first = min(1, int(number))
    return [min(series).format(str(first + n).zfill(len(number))) for n in range(min(int(total), 10_000))]
