"""Learns what no single row can tell about a file's layout."""

from dataclasses import replace
from itertools import islice

from handrail.core.errors import BatchError
from handrail.data.dataset import DataSet
from handrail.data.formatted import find_markups, opens_reply
from handrail.data.layouts import OPENAI_BATCH, TEXT
from handrail.data.mapping import ColumnMapping
from handrail.data.rows import find_key
from handrail.data.spread import draw_from_top, spread_records

FIRST_ROWS, _TEXTS = 100, 200


def with_file_layout(data: DataSet, mapping: ColumnMapping, may_guess: bool = False) -> ColumnMapping:
    """Return the mapping with whether the file is an OpenAI Batch file, or with the markup of its column `text`.

    Beside other columns, `text` is more often a document to classify. Its markup must then clearly open a reply.
    Unless `may_guess`, raise BatchError if several marks might open it.
    """
    if not (mapping.uses_layouts and mapping.by_usual_names) or mapping.markups:
        return mapping
    records = (fields for _, (fields, _) in islice(data.records(mapping), FIRST_ROWS))
    first = next((fields for fields in records if mapping.layout_of(fields)), {})
    if (layout := mapping.layout_of(first)) is not TEXT:
        return replace(mapping, is_openai_batch=layout is OPENAI_BATCH)
    drawn = draw_from_top(data.objects, _TEXTS) if data.objects else spread_records(data, mapping, _TEXTS)
    cells = (fields.get(find_key(fields, "text") or "") for *_, (fields, _) in drawn)
    markups = find_markups([cell for cell in cells if cell and isinstance(cell, str)])
    clear = tuple(markup for markup in markups if opens_reply(markup) or markup.end)
    markups = clear or (markups[:1] if len(first) == 1 else ())
    if markups and markups[0].rivals and not may_guess:
        raise BatchError(f"{data} {markups[0].doubt}. To send each text whole, give --column text.")
    return replace(mapping, markups=markups)
