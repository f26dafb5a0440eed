"""The service whose model runs in this process. It owns the engine, and submits prepared requests to it."""

import logging
import queue
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from handrail.checkpoint.checkpoint import Checkpoint
from handrail.core.engine_request import EngineRequest
from handrail.core.errors import HandrailError, LoadError
from handrail.core.identity import Identity
from handrail.core.model_version import ModelVersion
from handrail.core.output import RequestOutput
from handrail.core.output_format import Region
from handrail.core.prompt import Text, TokenIds
from handrail.core.request import Request
from handrail.core.rollout import Rollout, Routing, VersionSource
from handrail.core.runner import BLOCK_SIZE, DraftModel, Runner
from handrail.engine.engine import Engine, EngineStatus
from handrail.media.interface import ImageEncoder
from handrail.outputs.labels import LabelRanker, scoring_requests
from handrail.outputs.processor import BestOf, Listener, OutputProcessor, TopTokenBudget
from handrail.prompts.privacy import VisiblePrompt
from handrail.prompts.prompter import Prompter
from handrail.prompts.tokenizer import TokenOffset
from handrail.service.adapters import AdapterRegistry
from handrail.service.input_processor import InputProcessor
from handrail.service.interface import ModelInfo, Service
from handrail.service.prepared import PreparedRequest

logger = logging.getLogger(__name__)


class LocalService(Service):
    """A model that runs in this process. It owns the runner and `vision`, and closes them even if the warm-up fails."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        runner: Runner,
        plan: Mapping[str, Any],
        draft_model: DraftModel | None = None,
        vision: ImageEncoder | None = None,
    ) -> None:
        self.custom, self.hook_names = None, frozenset()
        context_length = _context_length(checkpoint, runner)
        self.engine = Engine(runner, checkpoint.settings, draft_model)
        self._cleanup = ExitStack()
        self._cleanup.callback(self.engine.close)
        if vision:
            self._cleanup.callback(vision.close)
        try:
            self._adapters = AdapterRegistry(checkpoint, runner, plan, vision)
            self._cleanup.callback(self._adapters.close)
            default = self._adapters.default
            self.settings = settings = default.settings
            self.prompter: Prompter = default.loaded.prompter  # the served model's; a named adapter may have another
            self.info = ModelInfo(
                name=default.identity.name,
                revision=checkpoint.revision,
                runner=runner.capabilities.name,
                plan=plan,
                vocab_size=checkpoint.vocab_size,
                eos_token_ids=default.loaded.eos_token_ids,
                eos_token_id=checkpoint.tokenizer.eos_token_id,
                context_length=context_length,
                max_input_tokens=min(context_length - 1, settings.max_input_tokens or context_length),
                has_chat_template=self.prompter.has_chat_template,
                takes_images=vision is not None,
                classifier=checkpoint.classifier,
            )
            self._inputs = InputProcessor(
                self.info, self._adapters, runner.capabilities.causal, checkpoint.num_embeddings
            )
            self._warm_up()
        except BaseException:
            self.close()
            raise

    def start_preprocess(self, requests: Sequence[Request]) -> None:
        return None

    def check_fixed(self, request: Request) -> None:
        self._inputs.check_fixed(request)

    def prepare(self, requests: Sequence[Request]) -> list[PreparedRequest]:
        return self._inputs.prepare(requests)

    def prepare_scoring(
        self, prepared: PreparedRequest, reply: str, eos_token_id: int | None
    ) -> PreparedRequest | None:
        return self._inputs.prepare_scoring(prepared, reply, eos_token_id)

    def submit(self, prepared: Sequence[PreparedRequest], listener: Listener) -> Callable[[], None]:
        """Queue the requests. `listener` runs on the engine's thread, and a cancelled one ends before the next step."""
        submissions = []
        budget = TopTokenBudget(min((each.version.settings.max_top_tokens for each in prepared), default=0))
        for index, each in enumerate(prepared):
            signed = partial(_add_identity, listener, each.identity.name, each.identity.fingerprint)
            for engine_request, receiver in _sequences(each, signed):
                processor = OutputProcessor(
                    index,
                    engine_request,
                    each.version.loaded.vocabulary,
                    receiver,
                    budget,
                    stream=each.request.stream and each.params.best_of == 1,  # candidates are compared whole
                    strip=each.request.strip,
                    echo=each.echo,
                    output_format=each.output_format,
                )
                submissions.append((engine_request, processor))
        sequences = self.engine.submit(submissions)

        def cancel() -> None:
            for sequence in sequences:
                sequence.cancel()

        return cancel

    def tokenize(self, request: Request) -> VisiblePrompt:
        return self._inputs.tokenize(request)

    def decode(self, ids: Sequence[int]) -> str:
        return self.prompter.decode(ids)

    def token_offsets(self, text: str, ids: tuple[int, ...]) -> tuple[TokenOffset, ...]:
        return self.prompter.token_offsets(text, ids)

    def chat_regions(self) -> tuple[Region, ...]:
        return self.prompter.parser_config.regions

    def list_models(self) -> list[Identity]:
        return [rollout.live.identity for rollout in self.list_rollouts()]

    def find_version(
        self, adapter_id: str | None = None, model: str | None = None, routing: Routing = "live"
    ) -> ModelVersion:
        return self._adapters.find(adapter_id, model, routing)

    def load_adapter(self, name: str, path: str, on_hub: bool = False) -> Identity:
        return self._adapters.load(name, path, on_hub)

    def unload_adapter(self, name: str) -> Identity:
        return self._adapters.unload(name)

    def list_rollouts(self) -> list[Rollout[VersionSource]]:
        return self._adapters.rollouts()

    def load_candidate(self, name: str, path: str, on_hub: bool, share: float, shadow: bool) -> Rollout[VersionSource]:
        return self._adapters.load_candidate(name, path, on_hub, share, shadow)

    def promote(self, name: str, share: float) -> Rollout[VersionSource]:
        return self._adapters.promote(name, share)

    def roll_back(self, name: str) -> Rollout[VersionSource]:
        return self._adapters.roll_back(name)

    def restore_rollout(self, saved: Rollout[VersionSource]) -> None:
        self._adapters.restore(saved)

    def engine_status(self) -> EngineStatus:
        return self.engine.status()

    def check_health(self) -> None:
        self.engine.status().check_health()

    def probe(self) -> bool:
        outputs: queue.SimpleQueue[RequestOutput] = queue.SimpleQueue()
        self.submit([self._trial_request((0,), 1)], outputs.put)
        return outputs.get().error is None

    def expect_grammars(self) -> None:
        self._adapters.expect_grammars()

    def close(self) -> None:
        self._cleanup.close()

    def _trial_request(self, ids: tuple[int, ...], max_new_tokens: int) -> PreparedRequest:
        """Make an internal request for the warm-up or a probe, to which none of the settings' defaults apply."""
        engine_request = EngineRequest.from_token_ids(ids, max_new_tokens)
        return PreparedRequest(Request(TokenIds(ids)), engine_request, self._adapters.default)

    def _warm_up(self) -> None:
        """Prefill and decode once. Any configured system prompt is the prompt, which puts it in the prefix cache."""
        keeps_prefix = self.settings.system_prompt and self.settings.prefix_cache and self.engine.capabilities.paged
        prefix = self.prompter.constant_prefix(Text("Hello")) if keeps_prefix else ()
        try:
            list(self.outputs([self._trial_request((prefix or (0, 0))[: self.info.context_length - 2], 2)]))
        except HandrailError as error:
            raise LoadError(f"The model loaded but failed its warm-up. {error}") from error.__cause__ or error


def _context_length(checkpoint: Checkpoint, runner: Runner) -> int:
    """Return the model's context length, or the size of the KV cache, with a warning, if that is smaller."""
    length = min(checkpoint.context_length, runner.capabilities.num_blocks * BLOCK_SIZE)
    if length < checkpoint.context_length:
        has_limit = checkpoint.settings.cache_tokens
        logger.warning(
            "The context is cut from %d tokens to the %d that the KV cache holds. For more, %s.",
            checkpoint.context_length,
            length,
            "raise cache_tokens" if has_limit else "set quantize or use a machine with more memory",
        )
    return length


def _add_identity(listener: Listener, model: str, fingerprint: str, output: RequestOutput) -> None:
    """Send `output` to `listener`, adding the model's name and fingerprint if it is the request's last."""
    listener(replace(output, model=model, fingerprint=fingerprint) if output.finished else output)


def _sequences(prepared: PreparedRequest, listener: Listener) -> list[tuple[EngineRequest, Listener]]:
    """Return the sequences that the engine runs for one reply, each with the listener for its outputs."""
    request = prepared.engine_request
    if labels := prepared.label_tokens:
        ranker = LabelRanker(request, labels, prepared.request.strip, listener)
        return [(each, partial(ranker.add, number)) for number, each in enumerate(scoring_requests(request, labels))]
    if (count := request.params.best_of) > 1:
        best_of = BestOf(count, listener)
        return [(request.fork(number), best_of) for number in range(count)]
    return [(request, listener)]
