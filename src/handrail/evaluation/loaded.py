"""Evaluates the model of a handler that is loaded already, and leaves it loaded."""

from collections.abc import Generator, Iterable, Sequence
from dataclasses import replace

from handrail.batch.model import recorded_settings
from handrail.batch.spec import JobSpec
from handrail.bulk.answers import Answered, RowProcessor, answer
from handrail.bulk.parameters import SharedParameters
from handrail.bulk.row_requests import prompt_token_ids
from handrail.core.errors import InputError, suggest
from handrail.core.json_values import Json
from handrail.core.validation import brief
from handrail.data.rows import Row
from handrail.evaluation.candidates import Candidate
from handrail.service.interface import Service


class LoadedModels:
    """Offers a service's model and named adapters as candidates, and answers their rows with `shared` added."""

    def __init__(self, service: Service, shared: SharedParameters, seed: int) -> None:
        self._service, self._shared, self._seed = service, shared, seed
        self.has_handler = bool(service.custom or service.hook_names)
        settings = recorded_settings(service.settings) | shared.values
        self.provenance: Json = {"model": service.list_models()[0].digest, "settings": settings}

    def find(self, job_spec: JobSpec, adapter_id: str | None, against: Sequence[str]) -> list[Candidate]:
        info, adapters = self._service.info, [each.name for each in self._service.list_models()[1:]]
        settings = self._service.find_version(adapter_id).settings
        is_raw = settings.prompt_format == "raw"
        its_spec = self._for_adapter(job_spec, adapter_id) if adapter_id else job_spec
        first = Candidate(adapter_id or info.name, its_spec, adapter_id, info.classifier, info.eos_token_id, is_raw)
        has_base = bool(adapter_id or job_spec.source.adapter_ids)
        candidates = [first]
        for name in dict.fromkeys(against):
            if name in adapters or (name == "base" and has_base):
                chosen = name if name in adapters else ""
                its_spec = self._for_adapter(job_spec, chosen)
                shown = f"{name} (2)" if name == first.name else name
                candidates.append(replace(first, name=shown, job_spec=its_spec, adapter_id=chosen))
            else:
                problem = f"has {brief(name)}, which is not among the handler's adapters.{suggest(name, adapters)}"
                raise InputError("against", f"{problem} To compare with other models, give a path in its place.")
        return candidates

    def _for_adapter(self, job_spec: JobSpec, name: str) -> JobSpec:
        """Return the job with every row read for this adapter, or for the served model if `name` is empty."""
        mapping, settings = job_spec.source.mapping, self._service.find_version(name or None).settings
        mapping = mapping.for_model(settings, {}, mapping.classifies)
        return replace(job_spec, source=replace(job_spec.source, mapping=mapping))

    def load(self, job_spec: JobSpec) -> "LoadedModels":
        return self

    def answer(self, rows: Iterable[Row], processor: RowProcessor) -> Generator[Answered, None, None]:
        return answer(self._service, map(self._shared.apply, rows), self._seed, processor)

    def prompt_token_ids(self, row: Row) -> tuple[int, ...] | None:
        return prompt_token_ids(self._service, self._shared.apply(row))

    def close(self) -> None:
        """Leave the service open, as it belongs to the handler."""
