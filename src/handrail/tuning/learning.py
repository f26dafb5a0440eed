"""Turns rows into what `tune` needs of them: a draft table for each version, and token ids to calibrate on."""

from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass, field

from handrail.bulk.answers import RowProcessor, answer
from handrail.bulk.row_requests import requests_for
from handrail.core.draft_table import DraftTable, ReplyCounter
from handrail.core.errors import InputError, TuneError
from handrail.core.json_values import Json
from handrail.core.output import RequestOutput
from handrail.data.rows import Row
from handrail.prompts.reply import reply_token_ids
from handrail.service.interface import Service
from handrail.service.prepared import PreparedRequest
from handrail.tuning.progress import Progress
from handrail.tuning.rows import TuningRows

SHARED_BY = 3  # an n-gram is kept only if this many different rows have it
_NGRAMS = 500_000  # the most that are counted, which take about 100 MB
_CALIBRATION_ROWS = 500
# For rows without a reply, the model writes at most this many replies, and about this many tokens.
_WRITTEN_REPLIES, _WRITTEN_TOKENS = 500, 20_000

Ids = tuple[int, ...]


@dataclass(slots=True)
class Learnt:
    """What the rows have given. A version is keyed by its adapter's name, or by None if it is the model itself."""

    counters: defaultdict[str | None, ReplyCounter] = field(
        default_factory=lambda: defaultdict(lambda: ReplyCounter(_NGRAMS))
    )
    calibration: dict[int, Ids] = field(default_factory=dict)  # by rank: whole rows, or only the replies to images
    rows: set[int] = field(default_factory=set)  # a hash of each, so that copies of a row count once
    written: int = 0  # how many of the replies are the model's
    faults: list[str] = field(default_factory=list)

    def add(self, name: str | None, rank: int, prompt: Ids, reply: Ids, row: Row, has_images: bool) -> None:
        """Learn from a row. Its ids tell neither which images it has nor what the model reads in their place."""
        if (key := hash((name, prompt, reply, repr(row.payload) if has_images else None))) not in self.rows:
            self.rows.add(key)
            self.counters[name].add(reply)
            if rank < _CALIBRATION_ROWS:
                self.calibration[rank] = reply if has_images else prompt + reply

    def tables(self) -> dict[str | None, DraftTable]:
        return {name: counter.shared_by(SHARED_BY) for name, counter in self.counters.items()}


def learn(service: Service, rows: TuningRows, progress: Progress) -> Learnt:
    """Tokenise the rows as `service` would. Where a row has no reply, the model writes one."""
    learnt, unanswered = Learnt(), list[Row]()
    for done, (row, example) in enumerate(rows.to_learn_from(), 1):
        if row.fault:
            learnt.faults.append(f"row {row.number:,}: {row.fault}")
        elif example.expected is not None and not example.is_call:  # a call's text is not what the model would write
            try:
                name, prompt, reply, has_images = _token_ids(service, row, example.expected)
                learnt.add(name, rows.ranks[row.number], prompt, reply, row, has_images)
            except InputError as error:
                learnt.faults.append(f"row {row.number:,}: {error}")
        elif rows.ranks[row.number] < _WRITTEN_REPLIES:
            unanswered.append(row)
        progress("Reading the rows", done, len(rows.ranks))
    _write_replies(service, sorted(unanswered, key=lambda row: rows.ranks[row.number]), rows, learnt, progress)
    if not learnt.rows:
        raise TuneError(f"No row of the data can be used. The first is {learnt.faults[0]}")
    return learnt


def _token_ids(service: Service, row: Row, reply: str) -> tuple[str | None, Ids, Ids, bool]:
    """Return the name of the version that answers a row, the ids of its prompt and reply, and whether it has images."""
    request = requests_for(service, row)[0]
    version = request.version or service.find_version(request.adapter_id, request.model)
    loaded = version.loaded
    prompt = loaded.prompter.encode(request.prompt, service.info.max_input_tokens, True, request.field, loaded.vision)
    ends, end = loaded.eos_token_ids, service.info.eos_token_id
    ids = reply_token_ids(loaded.prompter, request.prompt, prompt.text, reply, ends, end)
    checked = ids if prompt.image_inputs else (*prompt.ids, *ids)  # a processor's image token may have no logit
    if max(checked, default=0) >= service.info.vocab_size:
        raise InputError(request.field, "has a token that the model lacks.")
    return loaded.adapter and version.identity.name, prompt.ids, ids, bool(prompt.images)


class _TokenIds(RowProcessor):
    def reply(self, service: Service, row: Row, requests: list[PreparedRequest], outputs: list[RequestOutput]) -> Json:
        request, output = requests[0], outputs[0]
        if output.error:
            raise output.error
        name = request.version.loaded.adapter and request.identity.name
        has_images = bool(request.engine_request.image_spans or request.engine_request.image_inputs)
        reply = tuple(token.id for token in output.tokens)
        return {"name": name, "prompt": request.prompt_token_ids, "reply": reply, "has_images": has_images}


def _write_replies(
    service: Service, unanswered: list[Row], rows: TuningRows, learnt: Learnt, progress: Progress
) -> None:
    tokens = 0
    with closing(answer(service, unanswered, 0, _TokenIds())) as answered:
        for done, (row, reply) in enumerate(answered, 1):
            if "error" in reply:
                learnt.faults.append(f"row {row.number:,}: {reply['error']}")
            else:
                rank, asked = rows.ranks[row.number], unanswered[done - 1]
                learnt.add(reply["name"], rank, reply["prompt"], reply["reply"], asked, reply["has_images"])
                learnt.written, tokens = learnt.written + 1, tokens + len(reply["reply"])
            share = max(done / len(unanswered), tokens / _WRITTEN_TOKENS)
            progress("Writing replies", min(100, int(100 * share)), 100)
            if tokens >= _WRITTEN_TOKENS:
                break
