"""Evaluates the models of running servers, beside any that are loaded here."""

import time
from collections import deque
from collections.abc import Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from pathlib import Path
from threading import Event
from typing import Any

from handrail.batch.spec import JobSpec
from handrail.bulk.answers import Answered, RowProcessor, row_seed
from handrail.client.address import Address, is_url
from handrail.client.bodies import open_source, to_body
from handrail.client.connection import NO_CONNECTION, TIMEOUT
from handrail.client.server import Server
from handrail.client.stream import Reply
from handrail.core.cancellation import check_cancelled
from handrail.core.errors import BatchError, InputError, LoadError
from handrail.core.json_values import Json
from handrail.core.settings import Settings
from handrail.core.settings_sources import SettingsSources
from handrail.core.terminal import printable
from handrail.data.dataset import DataSet
from handrail.data.mapping import ColumnMapping
from handrail.data.rows import Row
from handrail.evaluation.candidates import Candidate, find_candidates, with_unique_names
from handrail.evaluation.text import calls_as_text
from handrail.evaluation.trial import Model, Models, without_thought
from handrail.protocols.handler import PARAMETER_NAMES
from handrail.protocols.messages import parse_arguments

_SENT = PARAMETER_NAMES | {"system", "tools", "tool_choice", "parallel_tool_calls"}
AT_ONCE = 8  # requests to one server
_ROW_SECONDS = 600
_BUSY = ("HTTP 429", "HTTP 503")
_PAUSES = (0.5, 2, 8, 30)  # seconds before each further try, while the server says that it is busy
_MAX_UNREACHED = 2 * AT_ONCE  # after this many rows in a row without any response, the server is taken to be gone


class ServerJobSpec(JobSpec):
    """A job whose `model` is a URL."""


def server_job_spec(
    url: str,
    flags: Mapping[str, Any],
    data: str | DataSet,
    mapping: ColumnMapping,
    seed: int = 0,
    *,
    image_column: str | None = None,
    image_root: Path | None = None,
    schema: Json | None = None,
) -> JobSpec:
    """Return the job for a server's model, as `make_job_spec` does for a model's files."""
    if schema is not None:
        if "grammar" in flags:
            raise BatchError("--schema and --grammar both say what a reply must match. Give one of them.")
        flags = {**flags, "grammar": {"type": "json_schema", "value": schema}}
    return ServerJobSpec(url, flags, open_source(data, mapping, image_column, image_root), seed)


class WithServers:
    """Offers the models that URLs name as candidates, and leaves the others to `local`.

    `parameters` are the job's settings or a handler's parameters, of which a server gets those that a request can
    hold. `keys` has one key for each server, in the order in which they are named, or is empty.
    """

    def __init__(self, local: Models, parameters: Mapping[str, Any], keys: Sequence[str]) -> None:
        self._local, self._keys, self.has_handler = local, keys, local.has_handler
        self._parameters = {name: value for name, value in parameters.items() if name in _SENT}
        self._servers: dict[str, tuple[Address, str | None]] = {}  # the address and the key, by URL

    def find(self, job_spec: JobSpec, adapter_id: str | None, against: Sequence[str]) -> list[Candidate]:
        others = list(dict.fromkeys(against))
        urls, local = [each for each in others if is_url(each)], [each for each in others if not is_url(each)]
        if not isinstance(job_spec, ServerJobSpec):
            candidates = self._local.find(job_spec, adapter_id, local)
            self._connect(urls)
        else:
            if adapter_id:
                raise BatchError("--adapter-id is for a model's files. Name a server's model after its URL: URL#NAME.")
            if not local and (name := next((name for name in job_spec.settings if name not in PARAMETER_NAMES), None)):
                raise BatchError(f"The setting {name} is for a model's files, and cannot change a running server.")
            self._connect([job_spec.model, *urls])
            candidates = [self._candidate(job_spec.model, job_spec), *(_stored(each, job_spec) for each in local)]
        candidates += [self._candidate(url, job_spec) for url in urls]
        if self._servers and any(each.classifier for each in candidates):
            raise BatchError("A classifier cannot be compared with a URL, as OpenAI's protocol has no route for it.")
        return with_unique_names(candidates)

    def load(self, job_spec: JobSpec) -> Model:
        if job_spec.model in self._servers:
            return ServerModel(Server(*self._servers[job_spec.model]), self._parameters, job_spec.seed)
        return self._local.load(job_spec)

    def _connect(self, urls: Sequence[str]) -> None:
        """Give each server its own key and no other, and check that it answers before any model is loaded."""
        addresses = {url: Address.parse(url) for url in urls}
        origins = list(dict.fromkeys(address.origin for address in addresses.values()))
        if self._keys and len(self._keys) != len(origins):
            raise BatchError(
                f"--api-key goes once with each server, in their order. Servers: {len(origins)}; keys: "
                f"{len(self._keys)}. Give '' for a server that has none."
            )
        if urls and self._parameters.get("candidate_labels"):
            raise BatchError("candidate_labels cannot be sent to a URL. Give --grammar with the type choice.")
        keys = dict(zip(origins, self._keys, strict=False))
        self._servers = {url: (address, keys.get(address.origin)) for url, address in addresses.items()}
        for address, key in self._servers.values():
            Server(address, key).close()

    def _candidate(self, url: str, job_spec: JobSpec) -> Candidate:
        source = replace(job_spec.source, mapping=job_spec.source.mapping.for_model(Settings(), {}, classifies=False))
        name = self._servers[url][0].name
        return Candidate(name, replace(job_spec, model=url, source=source), None, None, None, False, is_server=True)


def request_parameters(settings: Mapping[str, Any]) -> Json:
    """Return those of a job's settings that are parameters too, as values and not as a flag's text."""
    names = settings.keys() & PARAMETER_NAMES
    return SettingsSources({name: settings[name] for name in names}, warn=False).resolve().model_dump(include=names)


def _stored(model: str, job_spec: JobSpec) -> Candidate:
    try:
        return find_candidates(replace(job_spec, model=model), None, ())[0]
    except LoadError as error:
        raise BatchError(
            f"--against {model}: beside a URL, it should be a URL, a folder or a Hub id. {error}"
        ) from None


class ServerModel:
    """Answers rows through a server, a few at a time. A server gives no loss, and does not show its prompts."""

    def __init__(self, server: Server, parameters: Json, seed: int) -> None:
        self._server, self._parameters, self._seed, self._closed = server, parameters, seed, Event()
        self._fingerprints: dict[str, None] = {}
        self.provenance: Json = {"model": None, "settings": parameters, "fingerprints": self._fingerprints}

    def answer(self, rows: Iterable[Row], processor: RowProcessor) -> Generator[Answered, None, None]:
        remaining, waiting, unreached = iter(rows), deque[tuple[Row, Future[tuple[Json, Reply]]]](), 0
        with ThreadPoolExecutor(AT_ONCE, "handrail-row") as threads:
            try:
                while True:
                    check_cancelled()
                    more = islice(remaining, 4 * AT_ONCE - len(waiting))
                    waiting.extend((row, threads.submit(self._ask, row)) for row in more)
                    if not waiting:
                        return
                    row, future = waiting.popleft()
                    answer, reply = future.result()
                    unreached = unreached + 1 if reply.error and reply.error.kind in (NO_CONNECTION, TIMEOUT) else 0
                    if unreached == _MAX_UNREACHED:
                        name = self._server.address.name
                        raise BatchError(printable(f"{name} has stopped answering. {reply.error}"))
                    if reply.fingerprint and not reply.error:
                        self._fingerprints[reply.fingerprint] = None
                    yield row, answer
            except BaseException:  # such as Ctrl-C, which should not wait for the replies
                threads.shutdown(wait=False, cancel_futures=True)
                self.close()
                raise

    def prompt_token_ids(self, row: Row) -> None:
        return None

    def close(self) -> None:
        self._closed.set()
        self._server.close()

    def _ask(self, row: Row) -> tuple[Json, Reply]:
        """Return the fields of a row's `Answer`, with the server's reply."""
        try:
            body = to_body(row, self._parameters)
        except InputError as error:
            return {"error": row.fault or str(error)}, Reply()
        if not self._server.is_handrail:  # whose own settings are what its callers get; most others sample by default
            body.setdefault("temperature", 0)
        if sampled := bool(body.get("temperature")):
            body.setdefault("seed", row_seed(self._seed, row.number, 0) % 2**31)
        post = self._server.prepare(body)
        for pause in (*_PAUSES, None):
            reply = self._server.send(post, time.perf_counter() + _ROW_SECONDS)
            if pause is None or not (reply.error and reply.error.kind in _BUSY) or self._closed.wait(pause):
                break
        if reply.error:
            return {"error": str(reply.error)}, reply
        calls = [(name, parse_arguments("".join(pieces))) for name, *pieces in reply.calls.values()]
        text = calls_as_text(calls) if calls else without_thought("".join(reply.pieces))
        cut_off = reply.finish_reason == "length"
        return {
            "text": text,
            "is_call": bool(calls),
            "tokens": reply.tokens,
            "cut_off": cut_off,
            "sampled": sampled,
        }, reply
