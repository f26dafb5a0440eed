"""Turns what a caller asked into what the engine runs: defaults, checks, tokens, images and the grammar."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from handrail.core.cancellation import check_cancelled
from handrail.core.classifier import Classifier
from handrail.core.engine_request import Constraint, EngineRequest, Task
from handrail.core.errors import InputError, PromptTooLongError
from handrail.core.fixed import check_fixed
from handrail.core.model_version import ModelVersion
from handrail.core.output_format import OutputFormat
from handrail.core.request import Request
from handrail.core.sampling import SamplingParams
from handrail.core.settings import Settings
from handrail.core.validation import brief
from handrail.media.interface import ImageEncoder
from handrail.outputs.formats import resolve_output_format
from handrail.outputs.labels import spell_labels
from handrail.prompts.privacy import VisiblePrompt
from handrail.prompts.reply import reply_token_ids
from handrail.prompts.truncation import TokenizedPrompt
from handrail.service import limits
from handrail.service.adapters import AdapterRegistry
from handrail.service.interface import ModelInfo
from handrail.service.prepared import PreparedRequest
from handrail.service.versions import LoadedVersion

# People tokenise a prompt to learn how far over the context it is, so this may exceed the context.
MAX_TOKENIZED = 32_768


@dataclass(frozen=True, slots=True)
class _ChosenModel:
    """The version that answers one request, with what reads that request's text and images."""

    version: ModelVersion
    settings: Settings
    loaded: LoadedVersion
    vision: ImageEncoder | None  # shares cached images only with the same caller


class InputProcessor:
    """Checks and tokenises requests for LocalService. `Service` documents the methods. Any thread may call them."""

    def __init__(self, info: ModelInfo, adapters: AdapterRegistry, causal: bool, num_embeddings: int) -> None:
        self._info, self._adapters, self._causal = info, adapters, causal
        self._num_embeddings = num_embeddings

    def check_fixed(self, request: Request) -> None:
        self._check_fixed(request, self._choose_model(request))

    def prepare(self, requests: Sequence[Request]) -> list[PreparedRequest]:
        """Return one prepared request for each reply. A prompt is tokenised and its grammar compiled only once."""
        # Each name is looked up once, so that it stands for one version throughout the call.
        unresolved = dict.fromkeys((each.adapter_id, each.model) for each in requests if not each.version)
        found = {names: self._adapters.find(*names) for names in unresolved}
        chosen = [self._choose_model(each, each.version or found[each.adapter_id, each.model]) for each in requests]
        all_settings = [model.settings for model in {model.version: model for model in chosen}.values()]
        for settings in all_settings:
            limits.check_num_replies(requests, settings)
        prompts = list(map(self._prepare, requests, chosen))
        for settings in all_settings:
            limits.check_echoes(prompts, settings)
        prepared = [
            replace(each, engine_request=each.engine_request.fork(number)) if number else each
            for each in prompts
            for number in range(each.request.n)
        ]
        limits.check_num_sequences(prepared, self._adapters.default.settings)
        return prepared

    def prepare_scoring(
        self, prepared: PreparedRequest, reply: str, eos_token_id: int | None
    ) -> PreparedRequest | None:
        info, request = self._info, replace(prepared.request, stream=False)
        text, loaded = prepared.prompt_text, prepared.version.loaded
        ids = reply_token_ids(loaded.prompter, request.prompt, text, reply, loaded.eos_token_ids, eos_token_id)
        if not ids or max(ids) >= info.vocab_size or len(prepared.prompt_token_ids) + len(ids) >= info.context_length:
            return None
        return PreparedRequest(request, prepared.engine_request.scoring(ids), prepared.version, text)

    def tokenize(self, request: Request) -> VisiblePrompt:
        model = self._choose_model(request)
        self._check_fixed(request, model)
        if self._truncates(request, model):
            prompt = self._tokenize(request, model, self._resolve_params(request, model))
        else:
            limit = max(self._max_input_tokens(model), MAX_TOKENIZED)
            prompt = model.loaded.prompter.encode(request.prompt, limit, False, request.field, model.vision)
        return model.loaded.privacy.visible(request, prompt, model.vision)

    def _prepare(self, request: Request, model: _ChosenModel) -> PreparedRequest:
        check_cancelled()
        self._check_fixed(request, model)
        model.loaded.privacy.check(request)
        if self._info.classifier:
            return self._prepare_classification(request, model, self._info.classifier)
        params = self._resolve_params(request, model)
        self._check_ids("logit_bias", *params.logit_bias)
        self._check_ids("eos_token_id", *params.eos_token_id)
        if params.eos_token_id and params.ignore_eos:
            raise InputError("eos_token_id", "cannot be combined with ignore_eos. Send one of them.")
        limits.check_params(request, params, model.settings)
        request = self._with_default_reply(request, model, params)
        if request.candidate_labels:
            return self._prepare_labels(request, model, params)
        return self._prepare_generation(request, model, params)

    def _prepare_generation(self, request: Request, model: _ChosenModel, params: SamplingParams) -> PreparedRequest:
        prompt = self._tokenize(request, model, params)
        most = self._max_new_tokens(request, model, params, len(prompt.ids))
        output_format = resolve_output_format(request, prompt.text, model.loaded.prompter.parser_config)
        params = params.replace(max_new_tokens=most, min_new_tokens=min(params.min_new_tokens, most))
        constraint = self._constraint(model, output_format, params)
        if constraint:  # a grammar ends the reply with any of the version's own end tokens
            params = params.replace(eos_token_id=())
        request = replace(request, params=params)
        eos_token_ids = frozenset(() if params.ignore_eos else params.eos_token_id or model.loaded.eos_token_ids)
        engine_request = self._engine_request(request, model, "generate", prompt.ids, eos_token_ids, constraint)
        return self._with_prompt(request, engine_request, model, prompt, output_format)

    def _prepare_labels(self, request: Request, model: _ChosenModel, params: SamplingParams) -> PreparedRequest:
        if request.grammar or params.best_of > 1:
            other = request.grammar.field if request.grammar else "best_of"
            raise InputError("candidate_labels", f"cannot be combined with {other}. Send one of them.")
        prompt = self._tokenize(request, model, params)
        encode = partial(model.loaded.prompter.encode_reply, prompt.text)
        labels = spell_labels(request.candidate_labels, encode, model.loaded.eos_token_ids)
        self._check_ids("candidate_labels", *(max(label.ids) for label in labels))
        longest = max(len(label.ids) for label in labels)
        # A sequence that is scored to its end also samples one token, which needs room in the context.
        if len(prompt.ids) > (room := self._info.context_length - longest - 1):
            if room < 1:
                raise InputError("candidate_labels", f"has a label of {longest:,} tokens, which fills the context.")
            prompt = self._tokenize(request, model, params, room)
        # The labels share their prompt's cache even if `prefix_cache` is off. A random salt then hides it from others.
        salt = request.cache_salt if model.settings.prefix_cache else secrets.token_hex(8)
        request = replace(request, params=params.replace(max_new_tokens=longest), cache_salt=salt)
        engine_request = self._engine_request(request, model, "score", prompt.ids)
        return replace(self._with_prompt(request, engine_request, model, prompt, OutputFormat()), label_tokens=labels)

    def _prepare_classification(self, request: Request, model: _ChosenModel, classifier: Classifier) -> PreparedRequest:
        if (asked := request.classification) is None:
            fix = 'Send {"inputs": ...} to the handler or to POST /, or use `handrail batch`.'
            raise InputError(request.field, f"cannot be answered: this model is a classifier and writes no text. {fix}")
        if request.grammar or request.candidate_labels:  # a `preprocess` hook may have added these
            field = "grammar" if request.grammar else "candidate_labels"
            raise InputError(field, "is not for a classifier. Remove it.")
        request = replace(request, params=SamplingParams(truncate=request.params.truncate).replace(max_new_tokens=0))
        prompt = self._tokenize(request, model, request.params)
        function = asked.function_to_apply or classifier.function_to_apply
        engine_request = replace(
            self._engine_request(request, model, "classify", classifier.unpadded(prompt.ids)),
            classification=replace(asked, labels=classifier.labels, function_to_apply=function),
        )
        return PreparedRequest(request, engine_request, model.version, prompt.text)

    def _with_prompt(
        self,
        request: Request,
        engine_request: EngineRequest,
        model: _ChosenModel,
        prompt: TokenizedPrompt,
        output_format: OutputFormat,
    ) -> PreparedRequest:
        """Return the prepared request, with its echo and its images' embeddings.

        Call this after every check, because images are costly to encode.
        """
        if request.params.prompt_logprobs and (prompt.image_inputs or not self._causal):
            kind = "a prompt with images" if self._causal else "a prompt, which it reads both ways"
            problem = f"cannot be honoured, as this model gives no logprobs for {kind}."
            raise InputError(request.prompt_logprobs_field, f"{problem} Remove it.")
        echo = model.loaded.privacy.echo(request, prompt, model.vision)
        if model.vision and prompt.images:
            engine_request = model.vision.encode(engine_request, prompt)
        return PreparedRequest(
            request,
            engine_request,
            model.version,
            prompt.text,
            echo,
            output_format,
            chat_regions=model.loaded.prompter.parser_config.regions,
        )

    def _engine_request(
        self,
        request: Request,
        model: _ChosenModel,
        task: Task,
        ids: tuple[int, ...],
        eos_token_ids: frozenset[int] = frozenset(),
        constraint: Constraint | None = None,
    ) -> EngineRequest:
        """Return the engine's request for the prompt `ids`.

        It also tells the prefix cache which other callers may reuse each part of the prompt.
        """
        return EngineRequest(
            ids,
            request.params,
            task,
            request.field,
            eos_token_ids,
            constraint,
            model.loaded.draft_table,
            is_background=request.is_background,
            learns_drafts=request.is_row or model.settings.learn_drafts,
            num_prompt_top_tokens=request.num_prompt_top_tokens,
            adapter=model.loaded.adapter,
            cache_salt=request.cache_salt,
            cache_divisions=model.loaded.privacy.cache_divisions(request, ids),
            turn_ends=() if task == "classify" else self._turn_ends(model, ids),
        )

    def _choose_model(self, request: Request, version: ModelVersion | None = None) -> _ChosenModel:
        version = version or request.version or self._adapters.find(request.adapter_id, request.model)
        vision: ImageEncoder | None = version.loaded.vision
        if vision and any(owner := (request.cache_salt, request.credential, request.user)):
            vision = vision.with_salt(ascii(owner))
        return _ChosenModel(version, version.settings, version.loaded, vision)

    def _check_fixed(self, request: Request, model: _ChosenModel) -> None:
        if model.settings.fixed and not request.preprocessed:
            loaded, prompt = model.loaded, request.prompt
            is_raw, skips_template = loaded.prompter.is_raw(prompt), loaded.prompter.skips_prompt_template(prompt)
            check_fixed(request, model.settings, loaded.default_grammar, loaded.eos_token_ids, is_raw, skips_template)

    def _resolve_params(self, request: Request, model: _ChosenModel) -> SamplingParams:
        settings = model.settings
        return request.params.resolve(settings.sampling_defaults, settings.clamp, request.convention, request.n)

    def _with_default_reply(self, request: Request, model: _ChosenModel, params: SamplingParams) -> Request:
        """Add the settings' grammar or labels, unless the request asks for a reply that they would rule out."""
        grammar, labels = model.loaded.default_grammar, model.settings.candidate_labels
        if not (grammar or labels):
            return request
        has_own = request.grammar or request.candidate_labels or request.offers_tools
        if has_own or request.free_text or params.ignore_eos or request.params.max_new_tokens == 0:
            return request
        return replace(request, grammar=grammar, candidate_labels=labels)

    def _tokenize(
        self, request: Request, model: _ChosenModel, resolved: SamplingParams, room: int | None = None
    ) -> TokenizedPrompt:
        """Encode the prompt within its limit, and within `room` tokens if that is given."""
        context_length, limit = self._info.context_length, self._max_input_tokens(model)
        if request.params.max_new_tokens == 0:  # no room need be left for a reply
            limit = min(context_length, model.settings.max_input_tokens or context_length)
        limit = min(limit, request.params.truncate or limit, room or limit)
        # Leave room for the reply, but keep at least half the context for the prompt.
        if request.if_no_room == "cut_prompt":
            limit = min(limit, max(context_length - resolved.max_new_tokens, context_length // 2))
        try:
            prompt = model.loaded.prompter.encode(
                request.prompt, limit, self._truncates(request, model), request.field, model.vision
            )
        except PromptTooLongError as error:
            context = f"The context is {context_length} tokens, the reply's included."
            raise PromptTooLongError(error.field, f"{error.problem} {context}") from None
        # A processor may write an image token that has an embedding but no logit. Such a prompt is never scored, and
        # no draft is taken from it.
        count = self._num_embeddings if prompt.image_inputs else None
        self._check_ids(request.field, min(prompt.ids), max(prompt.ids), count=count)
        return prompt

    def _max_input_tokens(self, model: _ChosenModel) -> int:
        most = self._info.max_input_tokens
        return min(most, model.settings.max_input_tokens or most)

    def _truncates(self, request: Request, model: _ChosenModel) -> bool:
        asked = request.params.truncate is not None or request.if_no_room == "cut_prompt"
        return asked or model.settings.overflow == "truncate"

    def _turn_ends(self, model: _ChosenModel, ids: Sequence[int]) -> tuple[int, ...]:
        """Return where the first turn ends, which may be a system prompt, and where the last one does.

        A later prompt is likely to begin with the tokens up to there. Templates may rewrite what follows the last turn.
        """
        eos_token_ids = model.loaded.eos_token_ids
        ends = [length for length, token in enumerate(ids, 1) if token in eos_token_ids]
        return (*ends[:1], *ends[-1:])

    def _max_new_tokens(self, request: Request, model: _ChosenModel, resolved: SamplingParams, length: int) -> int:
        """Return the token limit of the reply to a prompt of `length` tokens."""
        least, room = request.params.min_new_tokens, self._info.context_length - length
        most = room if request.fill_context and "max_new_tokens" not in resolved.given else resolved.max_new_tokens
        if request.params.limits_total_length:
            assert resolved.max_length
            if resolved.max_length <= length:
                problem = f"is {resolved.max_length:,} and counts the prompt, which has {length:,} tokens."
                raise InputError("max_length", f"{problem} Raise it, or send max_new_tokens instead.")
            most = model.settings.clamped("max_new_tokens", resolved.max_length - length)
            if least > most:
                raise InputError("min_new_tokens", f"is {least:,}, but max_length leaves room for {most:,}. Lower it.")
        elif "max_new_tokens" not in request.params.given:
            most = model.settings.clamped("max_new_tokens", max(most, least))
        # With 0, only the prompt is read, whatever range `clamp` sets for replies.
        elif not request.params.max_new_tokens:
            most = 0
        elif most > room and request.if_no_room == "refuse":
            context_length = self._info.context_length
            problem = f"is {brief(most)}, but the prompt leaves room for {room:,} of {context_length:,} tokens."
            raise PromptTooLongError("max_new_tokens", f"{problem} Lower it, or leave it out to use all the room.")
        if least > most:
            raise InputError("min_new_tokens", f"is {least:,}, above max_new_tokens ({most:,}). Change one of them.")
        if least > room:
            raise InputError("min_new_tokens", f"is {least:,}, but the prompt leaves room for {room:,}. Lower it.")
        return min(most, room)

    def _constraint(
        self, model: _ChosenModel, output_format: OutputFormat, params: SamplingParams
    ) -> Constraint | None:
        if (grammar := output_format.grammar) is None:
            return None
        if params.ignore_eos:
            raise InputError("ignore_eos", f"cannot be combined with {grammar.field}, which ends the reply.")
        if not model.loaded.eos_token_ids.issuperset(params.eos_token_id):
            raise InputError(
                "eos_token_id", f"cannot add an end token to {grammar.field}, which ends the reply. Remove it."
            )
        return model.loaded.grammars.compile(grammar)

    def _check_ids(self, field: str, *ids: int, count: int | None = None) -> None:
        count = count or self._info.vocab_size
        for token in ids:
            if not 0 <= token < count:
                raise InputError(field, f"has token id {token}, and the model's ids end at {count - 1}.")
