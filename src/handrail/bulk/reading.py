"""Decides how rows are read for a model that is loaded already, as `batch` decides it from the model's files."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from handrail.core.errors import BatchError, InputError
from handrail.data.dataset import DataSet
from handrail.data.images import IMAGE_COLUMNS, ImageFiles
from handrail.data.mapping import ColumnMapping
from handrail.data.objects import ObjectRows
from handrail.service.interface import Service

# Matches the flags, with their placeholders, that are keyword arguments in Python.
_FLAG = re.compile(
    r"--(column|template|image-root|expected|against|match|adapter-id|schema|grammar)\b( (NAME|TEXT|FOLDER|COLUMN)\b)?"
)


def open_objects(rows: object, mapping: ColumnMapping, limit: int | None = None) -> DataSet:
    """Return the data set for an iterable. A bare prompt fills the one column that `mapping` names, if it names one."""
    names = set() if mapping.by_usual_names else set(mapping.names)
    objects = ObjectRows(rows, names.pop() if len(names) == 1 else "inputs", limit)
    return DataSet(objects.name, Path.cwd(), objects=objects)


def mapping_for(service: Service, mapping: ColumnMapping, adapter_id: object) -> ColumnMapping:
    """Return the mapping with what follows from the model. `adapter_id` answers the rows that name no adapter."""
    adapters = {}
    for identity in service.list_models():
        with suppress(InputError):  # it has just been unloaded
            adapters[identity.name] = service.find_version(model=identity.name).settings
    default = adapters.get(adapter_id, service.settings) if isinstance(adapter_id, str) else service.settings
    choices = adapters if len(adapters) > 1 else {}  # the first is the served model itself
    mapping = mapping.for_model(default, choices, classifies=service.info.classifier is not None)
    return replace(mapping, image_columns=IMAGE_COLUMNS if service.info.takes_images else ())


def image_files(service: Service, data: DataSet, root: str | os.PathLike[str] | None) -> ImageFiles | None:
    """Return the reader of the image files that rows name, or None if the model takes no images."""
    if root is not None and not service.info.takes_images:
        raise InputError("image_root", "is for images, and this model takes none. Leave it out.")
    if root is not None and not Path(root).is_dir():
        raise InputError("image_root", f"should be a folder; got {os.fspath(root)!r}.")
    roots = tuple(Path(each).resolve() for each in (data.folder, root) if each is not None)
    return ImageFiles(roots, service.settings.max_image_bytes) if service.info.takes_images else None


@contextmanager
def as_input_errors(field: str) -> Iterator[None]:
    """Raise a command's refusal of its input as an InputError, with keyword arguments in place of the flags."""
    try:
        yield
    except BatchError as error:
        raise InputError(field, _FLAG.sub(lambda flag: f"`{flag[1].replace('-', '_')}`", str(error))) from None
