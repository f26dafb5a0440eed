"""The check behind the setting `fixed`, which lists the settings that a request may not override."""

from collections.abc import Iterator

from handrail.core.errors import InputError
from handrail.core.prompt import Chat, Text
from handrail.core.request import Grammar, Request
from handrail.core.sampling import SamplingParams
from handrail.core.settings import Settings

_PROMPT = ("system_prompt", "prompt_template", "prompt_format")
_REPLY = ("grammar", "candidate_labels")

# One way in which a request overrides the settings: the request's field, an error message with {} for the setting's
# name, and the names of the settings that it overrides.
Change = tuple[str, str, tuple[str, ...]]


def check_fixed(
    request: Request,
    settings: Settings,
    grammar: Grammar | None,
    eos_token_ids: frozenset[int],
    is_raw: bool,
    skips_template: bool,
) -> None:
    """Raise InputError if the request overrides a fixed setting.

    A request may repeat the setting's own value. `grammar` is the grammar in the settings, and `eos_token_ids` the
    tokens that usually end a reply. `is_raw` says that the prompt goes through no template, and `skips_template` that
    it goes through a template other than `prompt_template`.
    """
    changes = (
        *_prompt_changes(request, settings, is_raw, skips_template),
        *_reply_changes(request, settings, grammar),
        *_sampling_changes(request, settings),
        *_ending_changes(request.params, eos_token_ids),
    )
    for field, problem, names in changes:
        if name := next((name for name in names if name in settings.fixed), None):
            raise InputError(field, problem.format(f"{name}, which is fixed on this server"))


def settings_in_conflict(settings: Settings) -> set[tuple[str, str]]:
    """Return each setting that makes a bare prompt override a fixed setting, paired with that fixed one."""
    if not settings.fixed:
        return set()
    request = Request(Text("?"), field="prompt_format")
    is_raw = settings.prompt_format == "raw"
    changes = (*_prompt_changes(request, settings, is_raw, False), *_sampling_changes(request, settings))
    return {(field, name) for field, _, names in changes for name in names if name in settings.fixed}


def _prompt_changes(request: Request, settings: Settings, is_raw: bool, skips_template: bool) -> Iterator[Change]:
    prompt = request.prompt
    if is_raw:
        names = _PROMPT[:2] if settings.prompt_format == "raw" else _PROMPT
        if isinstance(prompt, Text):
            yield request.field, "is formatted already, so it would skip {}. Send plain text or a chat.", names
        else:
            yield request.field, "is a raw prompt on this route, so it would skip {}. Post to / or send a chat.", names
    if not isinstance(prompt, Text | Chat):
        return
    if prompt.system_prompt not in (None, settings.system_prompt):
        yield "system_prompt", "would replace {}. Remove it.", ("system_prompt",)
    defaults = settings.chat_template_kwargs
    if any(name not in defaults or defaults[name] != value for name, value in prompt.template_arguments.items()):
        yield "chat_template_kwargs", "would change {}. Remove it.", ("chat_template_kwargs",)
    if not isinstance(prompt, Chat):
        return
    if prompt.system_suffix:
        yield "verbosity", "would add to {}. Remove it.", ("system_prompt",)
    systems = [(at, message) for at, message in enumerate(prompt.messages) if message["role"] == "system"]
    if systems not in ([], [(0, {"role": "system", "content": settings.system_prompt})]):
        yield request.field, "has a system message, which would replace {}. Remove it.", ("system_prompt",)
    if prompt.reasoning_effort:
        yield prompt.effort_field or "reasoning_effort", "would change {}. Remove it.", ("chat_template_kwargs",)
    if request.offers_tools:
        yield "tools", "would override {}. Remove them.", ("tools", "prompt_template", *_non_empty(settings, *_REPLY))
    if skips_template:
        yield request.field, "is a chat, which would skip {}. Send a string or fields to /.", ("prompt_template",)


def _reply_changes(request: Request, settings: Settings, grammar: Grammar | None) -> Iterator[Change]:
    """Yield each way in which the request replaces or turns off the settings' grammar or candidate labels.

    A request that overrides either of the two turns off both.
    """
    in_use = _non_empty(settings, *_REPLY)
    if own := request.grammar:
        if not grammar or (own.kind, own.value) != (grammar.kind, grammar.value):
            yield own.field, "would replace {}. Remove it.", ("grammar", *in_use)
    elif request.free_text and not request.candidate_labels:
        yield "parameters", "has a text grammar or empty labels, which would turn off {}. Remove that.", in_use
    if request.candidate_labels and set(request.candidate_labels) != set(settings.candidate_labels):
        yield "candidate_labels", "would replace {}. Remove it.", ("candidate_labels", *in_use)
    if request.params.ignore_eos:
        yield "ignore_eos", "would turn off {}. Remove it.", in_use
    if request.params.max_new_tokens == 0:
        yield _token_limit_name(request), "asks for no tokens, which would turn off {}. Ask for a reply.", in_use


def _sampling_changes(request: Request, settings: Settings) -> Iterator[Change]:
    """Yield each sampling param whose resolved value differs from the one that the settings alone give.

    Resolved values are compared because one param can change another: a `top_p` turns sampling on.
    """
    given = request.params.given
    usual = SamplingParams().resolve(settings.sampling_defaults, settings.clamp, "handler")
    asked = request.params.resolve(settings.sampling_defaults, settings.clamp, request.convention, request.n)
    for name in SamplingParams.model_fields:
        if getattr(asked, name) != getattr(usual, name) and name != "eos_token_id":
            causes = ("do_sample", "temperature", "top_p", "top_k", "min_p", "typical_p", "seed")
            field = name if name in given else next((cause for cause in causes if cause in given), "n")
            field = _token_limit_name(request) if field == "max_new_tokens" else field
            yield field, "would change {}. Remove it.", (name,)
    if asked.min_new_tokens > usual.max_new_tokens:
        yield "min_new_tokens", "would raise {}. Remove it.", ("max_new_tokens",)


def _ending_changes(params: SamplingParams, eos_token_ids: frozenset[int]) -> Iterator[Change]:
    """Yield each way in which transformers' params for the end of a reply do the work of another param."""
    if params.limits_total_length:
        yield "max_length", "would change {}. Remove it.", ("max_new_tokens",)
    if params.ignore_eos:
        yield "ignore_eos", "would turn off {}. Remove it.", ("eos_token_id",)
    if (asked := set(params.eos_token_id)) and asked != eos_token_ids:
        names = ("eos_token_id",) if asked > eos_token_ids else ("eos_token_id", "ignore_eos")
        yield "eos_token_id", "would change {}. Remove it.", names


def _token_limit_name(request: Request) -> str:
    """Return the name that the request's protocol has for `max_new_tokens`."""
    return "max_tokens" if request.convention == "openai" else "max_new_tokens"


def _non_empty(settings: Settings, *names: str) -> tuple[str, ...]:
    """Return those of `names` whose settings are not empty."""
    return tuple(name for name in names if getattr(settings, name))
