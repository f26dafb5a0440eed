"""Reads the prompts of rows as one model would, and tells whether two of them ask the same."""

import json
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from handrail.bulk.row_requests import parse_row, requests_for
from handrail.core.errors import InputError
from handrail.core.prompt import Chat, Prompt, Text, TokenIds
from handrail.core.settings import Settings
from handrail.data.rows import Row
from handrail.prompts.images import without_images
from handrail.service.interface import Service
from handrail.tuning.dataset.store import digest
from handrail.tuning.dataset.trl_rows import TrlRows


@dataclass(frozen=True, slots=True)
class Question:
    sent: Prompt
    prompt: Prompt  # as the `preprocess` hook has left it


@dataclass(frozen=True, slots=True)
class QuestionReader:
    settings: Settings
    rows: TrlRows
    hooked: Service | None  # runs a handler's hooks

    def read(self, row: Row) -> list[Question]:
        """Return a question for each of a row's prompts. Raise InputError if the model would refuse the row."""
        if row.fault:
            raise InputError("row", row.fault)
        sent = changed = requests_for(self.hooked, row) if self.hooked else parse_row(self.settings, row)
        if self.hooked and (started := self.hooked.start_preprocess(sent)):
            changed = list(started.result().requests)
        return [Question(before.prompt, after.prompt) for before, after in zip(sent, changed, strict=True)]

    def keys(self, question: Question) -> set[bytes]:
        """Return digests of which two questions share one if they ask the same, in whichever layout.

        One is of the words alone, without any system prompt. Another is of the served prompt, which finds a question
        that its caller has formatted already. Letter case, white space and Unicode's forms make no difference.
        """
        texts = {" ".join(_words(prompt)) for prompt in (question.sent, question.prompt)}
        with suppress(InputError):
            texts.add(self.rows.served(question.prompt).text)
        folded = (" ".join(unicodedata.normalize("NFKC", text).casefold().split()) for text in texts)
        return set(map(digest, filter(None, folded)))


def _words(prompt: Prompt) -> Iterator[str]:
    if isinstance(prompt, Text | Chat):
        for _, value in sorted(without_images(prompt.fields).items()):
            yield value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(prompt, Chat):
        yield from (message["content"] for message in prompt.messages if message["role"] != "system")
    elif not isinstance(prompt, TokenIds):
        yield prompt.text
