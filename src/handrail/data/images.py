"""Finds and reads the image files that rows name or that a folder holds. The service itself never opens a path."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from handrail.core.errors import InputError
from handrail.core.json_values import Json
from handrail.core.validation import brief
from handrail.data.rows import Row, prompt_key
from handrail.protocols.images import is_image

IMAGE_COLUMNS = ("image", "images")
_MAX_PATH = 4096
_SUFFIXES = re.compile(r"\.(jpe?g|jfif|png|webp|gif|bmp|tiff?|avif|hei[cf]|jp2|p[bgpn]m)", re.IGNORECASE)
_SYSTEM_FILES = re.compile(r"\..*|__MACOSX|@eaDir|Thumbs\.db|desktop\.ini", re.IGNORECASE | re.DOTALL)
_NO_PATH = re.compile(r"(?i:data:|https?://).*|[A-Za-z0-9+/]{64,}=*", re.DOTALL)


def is_path(source: object) -> bool:
    """Return whether an image's source names a file, and is not a URL or the image's own data."""
    return isinstance(source, str) and len(source) < _MAX_PATH and not (_NO_PATH.fullmatch(source) or is_image(source))


def list_folder(folder: Path) -> tuple[list[str], list[str]]:
    """Return the sorted relative paths of a folder's images at any depth, and those of its other files.

    Hidden files and system files, such as Thumbs.db, are left out.
    """

    def fail(error: OSError) -> None:
        raise error

    images: list[str] = []
    others: list[str] = []
    for place, folders, files in os.walk(folder, onerror=fail):
        folders[:] = [name for name in folders if not _SYSTEM_FILES.fullmatch(name)]
        links = [name for name in folders if Path(place, name).is_symlink()]  # os.walk does not follow these
        for path in (Path(place, name) for name in (*files, *links) if not _SYSTEM_FILES.fullmatch(name)):
            (images if _SUFFIXES.fullmatch(path.suffix) else others).append(path.relative_to(folder).as_posix())
    return sorted(images), sorted(others)


@dataclass(frozen=True, slots=True)
class ImageFiles:
    """Reads the image files that rows name.

    Relative paths are looked up in `roots`. A path outside `roots` is refused, because a data file may come from
    anyone.
    """

    roots: tuple[Path, ...]
    max_bytes: int

    def digest(self, cell: object, field: str) -> bytes:
        """Return the SHA-256 of the image file that a cell names, or b"" if the cell holds a URL or base64.

        Raise InputError for a file that `attach` could not read either.
        """
        image = self._read(cell, field)
        return hashlib.sha256(image).digest() if isinstance(image, bytes) else b""

    def attach(self, row: Row) -> Row:
        """Return the row with its images read into its payload, or with `fault` set if one cannot be read."""
        if row.fault or not row.images:
            return row
        try:
            images = [self._read(cell, row.image_column) for cell in row.images]
            return replace(row, payload=_with_images(row.payload, images, row.image_column), images=())
        except InputError as error:
            return replace(row, fault=str(error))

    def _read(self, cell: object, field: str) -> bytes | str:
        """Return the bytes of the file that a cell names.

        A URL or base64 is returned as it is, for the service to decode or refuse.
        """
        if isinstance(cell, dict):  # the Image feature of Hugging Face's datasets
            if isinstance(data := cell.get("bytes"), str):
                return data
            cell = cell.get("path")
        if not isinstance(cell, str):
            raise InputError(field, f"should be the path of an image; got {brief(cell)}.")
        if _NO_PATH.fullmatch(cell) and not any(os.path.isfile(root / cell) for root in self.roots):  # noqa: PTH113
            return cell
        try:
            with self._find(cell, field).open("rb") as stream:
                data = stream.read(min(os.fstat(stream.fileno()).st_size, self.max_bytes + 1))
        except OSError as error:
            raise InputError(field, f"{brief(cell)} cannot be read: {error.strerror}.") from None
        if len(data) > self.max_bytes:
            raise InputError(field, f"{brief(cell)} is over the limit (max_image_bytes) of {self.max_bytes:,} bytes.")
        return data

    def _find(self, cell: str, field: str) -> Path:
        places = list(self._places(cell))
        inside = [path for path in places if any(map(path.is_relative_to, self.roots))]
        if found := next(filter(Path.is_file, inside), None):
            return found
        if inside != places:
            problem = "leads outside the input's folder. To allow that, give --image-root FOLDER."
            raise InputError(field, f"{brief(cell)} {problem}")
        fix = "Paths start at the input's folder, or at --image-root."
        raise InputError(field, f"{brief(cell)} is not a file. {fix}")

    def _places(self, cell: str) -> Iterator[Path]:
        for name in (cell, cell.strip().replace("\\", "/")):
            for root in self.roots:
                with suppress(ValueError):  # a null character
                    yield Path(os.path.realpath(root / name))


def _with_images(payload: Json, images: list[bytes | str], column: str) -> Json:
    """Return the payload with the images added.

    They go under the column's name if that is a field of `prompt_template`, and otherwise under `image` or `images`.
    """
    prompt, value = payload.get("inputs"), images if len(images) > 1 else images[0]
    if column in payload and column != prompt_key(payload):  # a chat's own parts may have named the images
        return payload | {column: value}
    if "messages" in payload or isinstance(prompt, list):
        return payload | {"images": images}
    fields = prompt if isinstance(prompt, dict) else {"text": prompt} if prompt else {}
    name = column if column in fields else "images" if len(images) > 1 else "image"
    return payload | {"inputs": fields | {name: value}}
