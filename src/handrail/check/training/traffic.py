"""Captured requests, which show what callers send and not what training saw, so that no setting follows from them."""

from collections.abc import Sequence
from typing import Any

from handrail.bulk.row_requests import parse_row
from handrail.check.training.rows import Example, Rebuilt
from handrail.core.errors import InputError
from handrail.core.prompt import Chat, Text
from handrail.core.settings import Settings
from handrail.data.capture_rows import capture_row
from handrail.data.sample import SampleRow
from handrail.prompts.prompter import Prompter


def serve_traffic(tokenizer: Any, settings: Settings, rows: Sequence[SampleRow], context_length: int) -> Rebuilt:
    """Return the requests that these settings accept, as they would be served. Raise InputError if there is none."""
    prompter, examples, problem = Prompter(tokenizer, settings), [], ""
    limit = min(context_length - 1, settings.max_input_tokens or context_length)
    for row in rows:
        turns = row.messages or ()
        try:
            request = parse_row(settings, capture_row(row.number, row.fields, (), None))[0]
            prompt = Chat(turns[:-1]) if row.has_images else request.prompt  # images need the model's processor
            truncates = settings.overflow == "truncate" or request.params.truncate is not None
            served = prompter.encode(prompt, limit, truncates, request.field)
        except InputError as error:
            problem = problem or f"The first is row {row.number:,}: {error}"
            continue
        reply = turns[-1]["content"] if turns and turns[-1]["role"] == "assistant" else ""
        ids = (*served.ids, *prompter.encode_reply(served.text, reply))
        question = prompt if isinstance(prompt, Text | Chat) else Text(served.text)
        examples.append(Example(row.number, question, served.text, reply, ids, served.ids, has_images=row.has_images))
    if not examples:
        raise InputError("--data", f"has no sampled request that this model accepts without hooks. {problem}")
    warnings = ["Captures do not show what training saw. To compare the prompts with that, give the training rows."]
    if problem:
        warnings.append(f"{len(rows) - len(examples):,} of the sampled requests would be refused. {problem}")
    return Rebuilt(examples, warnings, None, [])
