"""Answers the rows of an iterable with a `Result` for each. This is the work behind `EndpointHandler.map`."""

import os
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

from handrail.bulk.answers import RowProcessor, answer, check_not_in_call
from handrail.bulk.parameters import SharedParameters
from handrail.bulk.progress import with_progress
from handrail.bulk.reading import as_input_errors, image_files, mapping_for, open_objects
from handrail.bulk.result import Result
from handrail.bulk.schema import ReplySchema
from handrail.core.errors import InputError
from handrail.core.json_values import Json
from handrail.core.output import RequestOutput
from handrail.data.mapping import ColumnMapping
from handrail.data.rows import ADAPTER, REPLY, TOOL_CALLS, Row
from handrail.data.source import check_first_rows, fitted
from handrail.protocols.handler import reply_text
from handrail.protocols.handler.replies import parse_json_reply
from handrail.service.interface import Service
from handrail.service.prepared import PreparedRequest

_RESULT = "result"


def answer_objects(
    service: Service,
    rows: object,
    column: str | None,
    template: str | None,
    schema: object,
    image_root: str | os.PathLike[str] | None,
    seed: int,
    progress: bool | None,
    parameters: Mapping[str, object],
) -> Generator[Result[Any], None, None]:
    """Check the arguments and the first rows at once, and return a generator of the results in order.

    If the iterable fails later, the generator first yields the results of the rows that came before.
    """
    service.check_health()
    check_not_in_call(service)
    reply_schema = None if schema is None else ReplySchema(schema)
    shared = SharedParameters(service, parameters, reply_schema)
    with as_input_errors("rows"):
        mapping = mapping_for(service, ColumnMapping(column, template), parameters.get(ADAPTER))
        data = open_objects(rows, mapping)
        images = image_files(service, data, image_root)
        mapping = fitted(data, mapping)
        check_first_rows(data, mapping, images)
    if mapping.is_openai_batch and shared.values:
        raise InputError("rows", "are OpenAI Batch requests, which hold their own parameters. Put them in each body.")
    objects, failures = data.objects, list[Exception]()
    assert objects

    def read() -> Iterator[Row]:
        try:
            for number, (fields, fault) in enumerate(objects.consume(), 1):
                row = mapping.row(number, fields, objects.is_table, fault)
                yield shared.apply(images.attach(row) if images else row)
        except Exception as error:
            failures.append(error)

    def results() -> Generator[Result[Any], None, None]:
        with closing(answer(service, read(), seed, _AsResults(reply_schema))) as answered:
            yield from with_progress((_result(*each) for each in answered), objects.count, progress)
        if failures:
            raise failures[0]

    return results()


def _result(row: Row, reply: Json) -> Result[Any]:
    return reply.get(_RESULT) or Result(error=reply["error"], reply=reply, columns=row.own)


class _AsResults(RowProcessor):
    """Records a row's whole `Result`, which holds what `batch` would record."""

    def __init__(self, schema: ReplySchema | None) -> None:
        self._schema = schema

    def reply(self, service: Service, row: Row, requests: list[PreparedRequest], outputs: list[RequestOutput]) -> Json:
        if (output := outputs[0]).error:
            raise output.error
        result: Result[Any] = Result(
            text=output.echo + output.text, finish_reason=output.finish_reason, columns=row.own
        )
        if not output.tool_calls:
            result = self._parsed(result, output.grammar_prefix + output.text)
        if result.error:
            return {_RESULT: result}
        reply = super().reply(service, row, requests, outputs)
        first = reply["replies"][0] if len(outputs) > 1 and not row.url else reply
        if output.tool_calls:
            result = replace(result, tool_calls=first.get(TOOL_CALLS, []))
        elif not self._schema and not row.url and requests[0].version.settings.reply_format == "json":
            result = replace(result, parsed=parse_json_reply(requests[0].params, output, requests[0].version.settings))
        return {_RESULT: replace(result, reply=reply)}

    def custom_reply(self, service: Service, row: Row, reply: Any) -> Json:
        reply, names = super().custom_reply(service, row, reply), service.settings.reply_names
        if error := reply.get("error"):
            return {_RESULT: Result(error=reply_text(error), reply=reply, columns=row.own)}
        whole = reply[REPLY] if reply.keys() == {REPLY} else reply
        text = reply_text(reply.get(names.get("generated_text", "generated_text"), whole))
        reason, calls = reply.get(names.get("finish_reason", "finish_reason")), reply.get(TOOL_CALLS) or []
        result: Result[Any] = Result(text=text, finish_reason=reason, tool_calls=calls, reply=reply, columns=row.own)
        return {_RESULT: result if calls else self._parsed(result, text)}

    def _parsed(self, result: Result[Any], text: str) -> Result[Any]:
        """Return the result with the value that `text` has under the schema, or with the reason why it has none."""
        if self._schema is None:
            return result
        try:
            return replace(result, parsed=self._schema.parse(text, cut_off=result.finish_reason == "length"))
        except ValueError as error:
            return replace(result, error=str(error), reply={"error": str(error)})
