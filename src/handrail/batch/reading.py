"""How a job's input is read, in the form that `.resume` stores, so that a resumed job reads it the same way."""

from dataclasses import dataclass, replace
from typing import Self

from handrail.core.json_values import Json
from handrail.data.dataset import DataSet
from handrail.data.mapping import ColumnMapping
from handrail.data.markup import Markup
from handrail.data.source import Source


@dataclass(frozen=True, slots=True)
class Reading:
    """What was decided or guessed about an input, and might be decided otherwise by a later release."""

    data_columns: frozenset[str]
    layouts: bool
    fields: bool  # whether columns fill the fields of `prompt_template`
    markups: tuple[Markup, ...]
    encodings: tuple[str, ...]  # one for each file, or none

    @classmethod
    def of(cls, source: Source) -> Self:
        mapping, encodings = source.mapping, tuple(file.encoding for file in source.data.files)
        return cls(mapping.data_columns, mapping.uses_layouts, bool(mapping.fields), mapping.markups, encodings)

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        """Parse the stored form. Raise LookupError, TypeError or ValueError if it is damaged."""
        markups = tuple(Markup(tuple(each["pieces"]), tuple(each["fields"]), each["end"]) for each in stored["markups"])
        for encoding in stored["encodings"]:
            "".encode(encoding)
        columns, encodings = frozenset(stored["data_columns"]), tuple(stored["encodings"])
        return cls(columns, bool(stored["layouts"]), bool(stored["fields"]), markups, encodings)

    def to_json(self) -> Json:
        return {
            "data_columns": sorted(self.data_columns),
            "layouts": self.layouts,
            "fields": self.fields,
            "markups": [{"pieces": each.pieces, "fields": each.fields, "end": each.end} for each in self.markups],
            "encodings": self.encodings,
        }

    def applied_to_mapping(self, mapping: ColumnMapping) -> ColumnMapping:
        mapping = replace(mapping, fields=mapping.fields if self.fields else ())
        return replace(mapping, data_columns=self.data_columns, uses_layouts=self.layouts, markups=self.markups)

    def applied_to_data(self, data: DataSet) -> DataSet:
        """Return the data set with the stored code page in place of each one that was guessed."""
        stored = dict(zip(data.files, self.encodings, strict=False))
        files = []
        for file in data.files:
            is_guess = not any(each.startswith("utf") for each in (file.encoding, stored.get(file, "utf")))
            files.append(replace(file, encoding=stored[file] if is_guess else file.encoding, decodes_json=self.layouts))
        return replace(data, files=tuple(files))
