"""Makes safetensors copies of weights that torch.save wrote. The original stays, and each copy records its digest."""

import hashlib
import json
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from handrail.checkpoint.places import ModelFiles
from handrail.core.errors import LoadError
from handrail.repo.folder import LocalRepo, read_start
from handrail.repo.stored import DTYPES, Stored, numpy_dtype
from handrail.repo.tensor_files import MAX_HEADER, tensors_in

_SOURCE = "handrail_converted_from"
INDEX = "model.safetensors.index.json"
_TYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def is_pickle(file: Path) -> bool:
    """Return whether the name of a file of weights says that torch.save wrote it."""
    return file.suffix not in (".safetensors", ".json")


def converted_names(pickles: Sequence[Path]) -> list[Path]:
    """Return the paths of the safetensors copies. `pickles` are one file, or all the shards of one model."""
    first, count = pickles[0], len(pickles)
    if count > 1:
        return [first.with_name(f"model-{n + 1:05}-of-{count:05}.safetensors") for n in range(count)]
    return [first.with_name(f"{_save_name(first)}.safetensors")]


def convert(pickles: Sequence[Path], trusted: bool) -> list[Path]:
    """Write safetensors copies of `pickles`, with an index for shards, and return their paths.

    A failure leaves none of the new files behind.
    """
    source = _digest(pickles)
    shards = dict(zip(converted_names(pickles), (tensors_in(each, trusted) for each in pickles), strict=True))
    contents: dict[Path, Iterable[bytes]] = {file: encode(tensors, source) for file, tensors in shards.items()}
    if len(shards) > 1:
        contents[pickles[0].with_name(INDEX)] = [_index(shards)]
    drafts = {file: file.with_name(f".{uuid.uuid4().hex}") for file in contents}
    try:
        for file, chunks in contents.items():
            with drafts[file].open("wb") as stream:
                stream.writelines(chunks)
        for file, draft in drafts.items():
            draft.replace(file)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
    return list(contents)


def encode(tensors: Mapping[str, Stored], source: str = "") -> Iterator[bytes]:
    """Yield a safetensors file in pieces. The safetensors package would hold all the tensors in memory at once."""
    # With the widest types first, every tensor starts at a multiple of its item size.
    names = sorted(tensors, key=lambda name: (-numpy_dtype(tensors[name].dtype).itemsize, name))
    entries: dict[str, object] = {"__metadata__": {"format": "pt", _SOURCE: source}}
    end = 0
    for name in names:
        start, end = end, end + (stored := tensors[name]).nbytes
        entries[name] = {"dtype": _TYPE_NAMES[stored.dtype], "shape": stored.shape, "data_offsets": (start, end)}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    yield len(header).to_bytes(8, "little") + header
    for name in names:
        yield tensors[name].read().tobytes()


def refuse_outdated_copies(files: ModelFiles) -> None:
    """Raise LoadError if a pickle was saved again after its safetensors copy was made.

    Safetensors are preferred to pickles, so the earlier model would be served.
    """
    folders = (folder for folder in {files.folder, files.base} if isinstance(folder.repo, LocalRepo))
    copies = (folder.path / name for folder in folders for name in folder.files if name.endswith(".safetensors"))
    for (folder, save), file in {(each.parent, _save_name(each)): each for each in copies}.items():
        pickles = originals_of(file)
        if not any(pickle.stat().st_ctime_ns >= file.stat().st_mtime_ns for pickle in pickles):
            continue
        if (source := source_of(file)) and source != _digest(pickles):
            raise LoadError(
                f"{pickles[0]} was saved again after `handrail bundle` converted it, so the safetensors copy holds "
                f"the earlier weights. Delete {folder / save}*.safetensors*."
            )


def originals_of(file: Path) -> list[Path]:
    """Return the pickles that a safetensors file replaces: the ones in its folder that are named like it."""
    siblings = file.parent.iterdir() if file.is_file() else ()
    pickles = (each for each in siblings if each.suffix in (".bin", ".pt", ".pth") and each.is_file())
    return sorted(each for each in pickles if _save_name(each) == _save_name(file))


def source_of(file: Path) -> str | None:
    """Return the digest of the pickles that a safetensors file was converted from, if it was."""
    size = int.from_bytes(read_start(file, 8), "little")
    with suppress(ValueError, LookupError, TypeError):
        return str(json.loads(read_start(file, 8 + min(size, MAX_HEADER))[8:])["__metadata__"][_SOURCE])
    return None


def _save_name(file: Path) -> str:
    """Return a file's stem without `pytorch_` or a shard's number: "model" for pytorch_model-00001-of-00002.bin."""
    return re.sub(r"^pytorch_(?=model)|-\d+-of-\d+$", "", file.stem)


def _index(shards: Mapping[Path, Mapping[str, Stored]]) -> bytes:
    size = sum(stored.nbytes for tensors in shards.values() for stored in tensors.values())
    places = {name: file.name for file, tensors in shards.items() for name in tensors}
    return json.dumps({"metadata": {"total_size": size}, "weight_map": places}, indent=2).encode()


def _digest(pickles: Iterable[Path]) -> str:
    return hashlib.sha256(" ".join(map(file_digest, sorted(pickles))).encode()).hexdigest()


def file_digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
