"""One loaded model, ready for requests from any thread: request -> tokens -> engine -> output."""

import logging
import queue
import secrets
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from handrail.checkpoint.checkpoint import Checkpoint
from handrail.core.cancellation import check_cancelled
from handrail.core.classifier import Classifier
from handrail.core.engine_request import Constraint, EngineRequest
from handrail.core.errors import ClosedError, HandrailError, InputError, LoadError, PromptTooLongError, SettingsError
from handrail.core.fixed import check_fixed
from handrail.core.output import RequestOutput
from handrail.core.prompt import Text
from handrail.core.request import OutputFormat, Request
from handrail.core.runner import BLOCK_SIZE, DraftModel, Runner
from handrail.core.sampling import SamplingParams
from handrail.core.validation import brief
from handrail.engine.engine import Engine
from handrail.outputs.detokenizer import Vocabulary
from handrail.outputs.formats import resolve_output_format
from handrail.outputs.grammar import GrammarCompiler
from handrail.outputs.labels import LabelRanker, scoring_requests, spell_labels
from handrail.outputs.processor import BestOf, Listener, OutputProcessor, TopTokenBudget
from handrail.prompts.classifier import ClassifierPrompter
from handrail.prompts.privacy import PromptPrivacy, VisiblePrompt
from handrail.prompts.prompter import Prompter
from handrail.prompts.truncation import TokenizedPrompt
from handrail.protocols.grammars import default_grammar
from handrail.service.adapters import Adapters

if TYPE_CHECKING:
    from handrail.media.encoder import Vision

MAX_STOP_LENGTH = 256
# People tokenise a prompt to learn how far over the context it is, so this may exceed the context.
MAX_TOKENIZED = 32_768

CustomCall = Callable[[Mapping[str, Any]], Any]

logger = logging.getLogger(__name__)


class Service:
    """Takes over the runner and `vision`: they are closed if the warm-up fails, and by `close`."""

    custom: CustomCall | None = None  # a handler's own `__call__`, to which the handler's routes pass their payloads
    open_routes: tuple[str, ...] = ()  # patterns of the other routes that answer although there is such a `__call__`

    def __init__(
        self,
        checkpoint: Checkpoint,
        runner: Runner,
        plan: Mapping[str, Any],
        draft_model: DraftModel | None = None,
        vision: "Vision | None" = None,
    ) -> None:
        self.revision, self.plan = checkpoint.revision, plan
        self._vision, self.takes_images = vision, vision is not None
        # The doors see only the settings.
        self.settings = settings = checkpoint.settings.model_copy(update={"images": self.takes_images})
        self.vocab_size, self.classifier = checkpoint.vocab_size, checkpoint.classifier
        self.context_length = min(checkpoint.context_length, runner.capabilities.num_blocks * BLOCK_SIZE)
        if self.context_length < checkpoint.context_length:
            logger.warning(
                "The context is cut from %d tokens to the %d that the KV cache holds. For more, %s.",
                checkpoint.context_length,
                self.context_length,
                "raise cache_tokens" if settings.cache_tokens else "set quantize or use a machine with more memory",
            )
        self.max_input_tokens = min(self.context_length - 1, settings.max_input_tokens or self.context_length)
        self.engine = Engine(runner, settings, draft_model)
        self._cleanup = ExitStack()
        self._cleanup.callback(self.engine.close)
        if vision:
            self._cleanup.callback(vision.close)
        try:
            self.vocabulary = Vocabulary(checkpoint.tokenizer)
            self.prompter = (ClassifierPrompter if self.classifier else Prompter)(
                checkpoint.tokenizer, settings, vision or checkpoint.no_images
            )
            self._privacy = PromptPrivacy(self.prompter, settings)
            self.has_chat_template = self.prompter.has_chat_template
            for warning in self.prompter.warnings:
                logger.warning("%s", warning)
            named = checkpoint.eos_token_ids | self.prompter.eos_token_ids
            self.eos_token_ids = frozenset(token for token in named if 0 <= token < self.vocab_size)
            self.grammars = GrammarCompiler(self._token_bytes, self.vocab_size, self.eos_token_ids)
            self._grammar = default_grammar(settings)
            self.adapters = Adapters(checkpoint, runner, self.eos_token_ids, plan.get("device", "cpu") == "cpu", vision)
            self._cleanup.callback(self.adapters.close)
            self.identity = self.adapters.default
            self.name = self.identity.name
            self._warm_up()
            self._check_default_grammar()
        except BaseException:
            self.close()
            raise

    def start_preprocess(self, requests: Sequence[Request]) -> Future[list[Request]] | None:
        """Start a user's `preprocess` hook, if there is one. A server awaits this, so that none of its threads waits.

        `prepare` and `tokenize` run the hook themselves for requests that have not been through it.
        """
        return None

    def start_call(self, payload: Mapping[str, Any]) -> Future[Any]:
        """Start `custom` on a thread of its own. Only for a service that has one."""
        raise NotImplementedError

    def check_fixed(self, request: Request) -> None:
        """Refuse a request that changes a setting which `fixed` names. A hook may change them."""
        if self.settings.fixed and not request.preprocessed:
            is_raw, skips = self.prompter.is_raw(request.prompt), self.prompter.skips_prompt_template(request.prompt)
            check_fixed(request, self.settings, self._grammar, is_raw, skips)

    def prepare(self, requests: Sequence[Request]) -> list[Request]:
        """Check and tokenise, or raise InputError. Gives a request for each reply, in time that follows the prompts."""
        settings, field = self.settings, requests[0].field.partition("[")[0]
        if (count := sum(request.n for request in requests)) > settings.max_inputs:
            problem = f"asks for {count:,} replies, and the limit (max_inputs) is {settings.max_inputs:,}."
            raise InputError(field, f"{problem} Split the call.")
        firsts = list(map(self._prepare, requests))
        self._check_echoes(firsts)
        prepared = [first.fork(number) for first in firsts for number in range(first.n)]
        if (count := sum(request.num_sequences for request in prepared)) > settings.max_queue:
            problem = f"needs {count:,} sequences, and the limit (max_queue) is {settings.max_queue:,}."
            raise InputError(field, f"{problem} Split the call.")
        return prepared

    def tokenize(self, request: Request) -> VisiblePrompt:
        """Make the prompt alone, as `prepare` would, except that it may be too long. Its images are not encoded."""
        self.check_fixed(request)
        request = replace(request, adapter=self.adapters.resolve(request))
        vision = self._vision_for(request)
        if self._truncates(request):
            prompt = self._tokenize(request, self._resolve(request))
        else:
            limit = max(self.max_input_tokens, MAX_TOKENIZED)
            prompt = self._prompter_for(request).encode(request.prompt, limit, False, request.field, vision)
        return self._privacy.visible(request, prompt, vision)

    def submit(self, prepared: Sequence[Request], listener: Listener) -> Callable[[], None]:
        """Returns at once, or raises OverloadedError or ClosedError.

        `listener` is called on the engine's thread and must not block. The function that is returned cancels what is
        unfinished, which then ends before the next step with the reason "cancelled".
        """
        submissions, budget = [], TopTokenBudget(self.settings.max_top_tokens)
        for index, request in enumerate(prepared):
            submissions += [
                (_for_engine(each), OutputProcessor(index, each, self.vocabulary, receiver, budget))
                for each, receiver in _sequences(request, partial(_signed, listener, *self.identify(request)))
            ]
        sequences = self.engine.submit(submissions)

        def cancel() -> None:
            for sequence in sequences:
                sequence.cancel()

        return cancel

    def outputs(self, prepared: Sequence[Request]) -> Generator[RequestOutput, None, None]:
        """Submit, and wait for each output. A failure is raised; that, or closing the generator, cancels the rest."""
        outputs: queue.SimpleQueue[RequestOutput] = queue.SimpleQueue()
        cancel = self.submit(prepared, outputs.put)
        try:
            unfinished = len(prepared)
            while unfinished:
                check_cancelled()
                try:
                    output = outputs.get(timeout=0.1)
                except queue.Empty:
                    continue
                if output.error:
                    raise output.error
                unfinished -= output.finished
                yield output
        finally:
            cancel()

    def generate(self, requests: Sequence[Request]) -> list[RequestOutput]:
        """Prepare requests that are not streamed, and wait for their replies, in order."""
        with closing(self.outputs(self.prepare(requests))) as outputs:
            return sorted(outputs, key=lambda output: output.index)

    def identify(self, prepared: Request) -> tuple[str, str]:
        """The name and the fingerprint of what answers it."""
        identity = prepared.adapter.identity if prepared.adapter else self.identity
        return identity.name, identity.fingerprint

    def expect_grammars(self) -> None:
        """Do now what the first grammar would do, which pauses every stream. For a server, before it is ready."""
        self.grammars.tokenizer_info()

    def check_health(self) -> None:
        if not self.engine.healthy:
            raise ClosedError("The engine has stopped. The server's log says why; restart it.")

    def close(self) -> None:
        self._cleanup.close()

    def _prepare(self, request: Request) -> Request:
        check_cancelled()
        self.check_fixed(request)
        self._privacy.check(request)
        request = replace(request, adapter=self.adapters.resolve(request))
        if self.classifier:
            return self._prepare_classification(request, self.classifier)
        params = self._resolve(request)
        self._check_limits(params)
        request = self._with_default_reply(request, params)
        if request.candidate_labels:
            return self._prepare_labels(request, params)
        prompt = self._tokenize(request, params)
        most = self._max_new_tokens(request, params, self.context_length - len(prompt.ids))
        output_format = resolve_output_format(request, prompt.text, self.prompter.parser_config)
        request = replace(
            request,
            params=params.replace(max_new_tokens=most, min_new_tokens=min(params.min_new_tokens, most)),
            eos_token_ids=frozenset() if params.ignore_eos else self.eos_token_ids,
            output_format=output_format,
            constraint=self._constraint(output_format, params),
        )
        return self._with_prompt(request, prompt)

    def _resolve(self, request: Request) -> SamplingParams:
        return request.params.resolve(
            self.settings.sampling_defaults, self.settings.clamp, request.convention, request.n
        )

    def _with_prompt(self, request: Request, prompt: TokenizedPrompt) -> Request:
        """Add the prompt and all that follows from it. This is the last step, as images are costly to encode."""
        vision = self._vision_for(request)
        request = replace(
            request,
            prompt_token_ids=prompt.ids,
            prompt_text=prompt.text,
            turn_ends=self._turn_ends(prompt.ids),
            echo=self._privacy.echo(request, prompt, vision),
            cache_divisions=self._privacy.cache_divisions(request, prompt.ids),
        )
        if not (vision and prompt.pictures):
            return request
        encoded = vision.encode(_for_engine(request), prompt.pictures)
        return replace(request, image_spans=encoded.image_spans, rope_positions=encoded.rope_positions)

    def _prompter_for(self, request: Request) -> Prompter:
        return self.adapters.own_prompter(request.adapter) or self.prompter

    def _vision_for(self, request: Request) -> "Vision | None":
        vision: Vision | None = request.adapter.vision if request.adapter else self._vision
        owner = (request.cache_salt, request.credential, request.user)
        return vision.with_salt(ascii(owner)) if vision and any(owner) else vision

    def _with_default_reply(self, request: Request, params: SamplingParams) -> Request:
        """The settings' grammar or labels, unless the request asks for a reply that they would rule out."""
        has_own = request.grammar or request.candidate_labels or request.offers_tools
        if has_own or request.free_text or params.ignore_eos or request.params.max_new_tokens == 0:
            return request
        return replace(request, grammar=self._grammar, candidate_labels=self.settings.candidate_labels)

    def _prepare_labels(self, request: Request, params: SamplingParams) -> Request:
        if request.grammar or params.best_of > 1:
            other = request.grammar.field if request.grammar else "best_of"
            raise InputError("candidate_labels", f"cannot be combined with {other}. Send one of them.")
        prompt = self._tokenize(request, params)
        encode = partial(self._prompter_for(request).encode_reply, prompt.text)
        labels = spell_labels(request.candidate_labels, encode, self.eos_token_ids)
        self._check_ids("candidate_labels", *(max(label.ids) for label in labels))
        longest = max(len(label.ids) for label in labels)
        # A sequence that is scored to its end needs the room of one more token, which it samples.
        if len(prompt.ids) > (room := self.context_length - longest - 1):
            if room < 1:
                raise InputError("candidate_labels", f"has a label of {longest:,} tokens, which fills the context.")
            prompt = self._tokenize(request, params, room)
        request = replace(
            request,
            params=params.replace(max_new_tokens=longest),
            label_tokens=labels,
            cache_salt=request.cache_salt if self.settings.prefix_cache else secrets.token_hex(8),
        )
        return self._with_prompt(request, prompt)

    def _prepare_classification(self, request: Request, classifier: Classifier) -> Request:
        if (asked := request.classification) is None:
            fix = 'Send {"inputs": ...} to the handler or to POST /, or use `handrail batch`.'
            raise InputError(request.field, f"cannot be answered: this model is a classifier and writes no text. {fix}")
        if request.grammar or request.candidate_labels:  # which a hook may have added
            raise InputError(
                "grammar" if request.grammar else "candidate_labels", "is not for a classifier. Remove it."
            )
        request = replace(request, params=SamplingParams(truncate=request.params.truncate).replace(max_new_tokens=0))
        prompt, function = self._tokenize(request, request.params), asked.function_to_apply
        asked = replace(asked, labels=classifier.labels, function_to_apply=function or classifier.function_to_apply)
        ids = classifier.unpadded(prompt.ids)
        request = replace(request, prompt_token_ids=ids, prompt_text=prompt.text, classification=asked)
        return replace(request, cache_divisions=self._privacy.cache_divisions(request, ids))

    def _check_limits(self, params: SamplingParams) -> None:
        self._check_ids("logit_bias", *params.logit_bias)
        if len(params.stop) > (most := self.settings.max_stop_sequences):
            raise InputError("stop", f"has {len(params.stop):,} strings, and the limit (max_stop_sequences) is {most}.")
        if (longest := max(map(len, params.stop), default=0)) > MAX_STOP_LENGTH:
            raise InputError("stop", f"has a string of {longest:,} characters, and the limit is {MAX_STOP_LENGTH}.")
        if params.best_of > (most := self.settings.max_best_of):
            raise InputError("best_of", f"is {params.best_of:,}, and the limit (max_best_of) is {most}.")
        if params.best_of > 1 and params.greedy:
            raise InputError("best_of", "needs sampling, as greedy replies are all the same. Set a temperature.")

    def _check_echoes(self, requests: Sequence[Request]) -> None:
        """Each of `n` replies may repeat its prompt, and score it, so a small call could ask for gigabytes."""
        repeated = sum((request.n - 1) * len(request.echo) for request in requests)
        if repeated > (most := self.settings.max_body_bytes):
            problem = f"would repeat {repeated:,} characters, and the limit (max_body_bytes) is {most:,}."
            raise InputError("echo", f"{problem} Lower n.")
        entries = 0
        for request in requests:
            if request.params.prompt_logprobs and (request.n > 1 or request.num_prompt_top_tokens):
                copies = request.n * request.params.best_of
                entries += copies * len(request.prompt_token_ids) * max(1, request.num_prompt_top_tokens)
        if entries > (most := self.settings.max_top_tokens):
            problem = f"would give {entries:,} logprobs for the prompts, and the limit (max_top_tokens) is {most:,}."
            raise InputError("echo", f"{problem} Lower n or logprobs, or split the call.")

    def _tokenize(self, request: Request, resolved: SamplingParams, room: int | None = None) -> TokenizedPrompt:
        asked, limit = request.params.truncate, self.max_input_tokens
        if request.params.max_new_tokens == 0:  # no room need be left
            limit = min(self.context_length, self.settings.max_input_tokens or self.context_length)
        limit = min(limit, asked or limit, room or limit)
        if request.if_no_room == "cut_prompt":  # but to no less than half the context, however long a reply may be
            limit = min(limit, max(self.context_length - resolved.max_new_tokens, self.context_length // 2))
        truncate = self._truncates(request)
        try:
            prompt = self._prompter_for(request).encode(
                request.prompt, limit, truncate, request.field, self._vision_for(request)
            )
        except PromptTooLongError as error:
            context = f"The context is {self.context_length} tokens, the reply's included."
            raise PromptTooLongError(error.field, f"{error.problem} {context}") from None
        self._check_ids(request.field, min(prompt.ids), max(prompt.ids))
        return prompt

    def _truncates(self, request: Request) -> bool:
        asked = request.params.truncate is not None or request.if_no_room == "cut_prompt"
        return asked or self.settings.overflow == "truncate"

    def _turn_ends(self, ids: Sequence[int]) -> tuple[int, ...]:
        """Of the first turn, which may be a system prompt, and of the last, after which templates rewrite a chat."""
        ends = [length for length, token in enumerate(ids, 1) if token in self.eos_token_ids]
        return (*ends[:1], *ends[-1:])

    def _max_new_tokens(self, request: Request, resolved: SamplingParams, room: int) -> int:
        least = request.params.min_new_tokens
        most = room if request.fill_context and "max_new_tokens" not in resolved.given else resolved.max_new_tokens
        if "max_new_tokens" not in request.params.given:
            most = self.settings.clamped("max_new_tokens", max(most, least))
        elif not request.params.max_new_tokens:  # the prompt is only read, whatever range `clamp` sets for replies
            most = 0
        elif most > room and request.if_no_room == "refuse":
            problem = f"is {brief(most)}, but the prompt leaves room for {room:,} of {self.context_length:,} tokens."
            raise PromptTooLongError("max_new_tokens", f"{problem} Lower it, or leave it out to use all the room.")
        if least > most:
            raise InputError("min_new_tokens", f"is {least:,}, above max_new_tokens ({most:,}). Change one of them.")
        if least > room:
            raise InputError("min_new_tokens", f"is {least:,}, but the prompt leaves room for {room:,}. Lower it.")
        return min(most, room)

    def _constraint(self, output_format: OutputFormat, params: SamplingParams) -> Constraint | None:
        if (grammar := output_format.grammar) is None:
            return None
        if params.ignore_eos:
            raise InputError("ignore_eos", f"cannot be combined with {grammar.field}, which ends the reply.")
        return self.grammars.compile(grammar)

    def _token_bytes(self, token: int) -> bytes:
        return self.vocabulary.in_reply(token, self.prompter.parser_config.markup)

    def _check_ids(self, field: str, *ids: int) -> None:
        for token in ids:
            if not 0 <= token < self.vocab_size:
                raise InputError(field, f"has token id {token}, and the model's ids end at {self.vocab_size - 1}.")

    def _check_default_grammar(self) -> None:
        """At the start, rather than at each request."""
        try:
            if self._grammar:
                self.grammars.compile(self._grammar)
        except InputError as error:
            raise SettingsError(f"Setting {error}") from None

    def _warm_up(self) -> None:
        """Prefill and decode once. The prompt is the configured system prompt, which so enters the prefix cache."""
        keeps_prefix = self.settings.system_prompt and self.settings.prefix_cache and self.engine.capabilities.paged
        prefix = self.prompter.constant_prefix(Text("Hello")) if keeps_prefix else ()
        try:
            list(self.outputs([Request.from_token_ids((prefix or (0, 0))[: self.context_length - 2], 2)]))
        except HandrailError as error:
            raise LoadError(f"The model loaded but failed its warm-up. {error}") from error.__cause__ or error


def _for_engine(request: Request) -> EngineRequest:
    return EngineRequest(
        request.prompt_token_ids,
        request.params,
        "score" if request.label_tokens else "classify" if request.classification else "generate",
        request.field,
        eos_token_ids=request.eos_token_ids,
        constraint=request.constraint,
        score_start=request.score_start,
        num_prompt_top_tokens=request.num_prompt_top_tokens,
        classification=request.classification,
        adapter=request.adapter,
        image_spans=request.image_spans,
        rope_positions=request.rope_positions,
        cache_salt=request.cache_salt,
        cache_divisions=request.cache_divisions,
        turn_ends=request.turn_ends,
    )


def _signed(listener: Listener, model: str, fingerprint: str, output: RequestOutput) -> None:
    listener(replace(output, model=model, fingerprint=fingerprint) if output.finished else output)


def _sequences(request: Request, listener: Listener) -> list[tuple[Request, Listener]]:
    """What the engine runs for one reply, each with what hears its outputs."""
    if request.label_tokens:
        ranker = LabelRanker(request, listener)
        return [(each, partial(ranker.add, number)) for number, each in enumerate(scoring_requests(request))]
    if (count := request.params.best_of) > 1:
        best_of = BestOf(count, listener)
        return [(replace(request, stream=False).fork(number), best_of) for number in range(count)]
    return [(request, listener)]
