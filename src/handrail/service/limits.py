"""The limits on what one call may ask for. Each check raises InputError, which names the limit."""

from collections.abc import Sequence

from handrail.core.errors import InputError
from handrail.core.request import Request
from handrail.core.sampling import SamplingParams
from handrail.core.settings import Settings
from handrail.service.prepared import PreparedRequest

MAX_STOP_LENGTH = 256
_NEEDS_SAMPLING = "needs sampling, as greedy replies are all the same. Set a temperature."


def check_num_replies(requests: Sequence[Request], settings: Settings) -> None:
    if (count := sum(request.n for request in requests)) > settings.max_inputs:
        problem = f"asks for {count:,} replies, and the limit (max_inputs) is {settings.max_inputs:,}."
        raise InputError(_call_field(requests[0]), f"{problem} Split the call.")


def check_num_sequences(prepared: Sequence[PreparedRequest], settings: Settings) -> None:
    """Refuse a call that would not fit even into an empty queue."""
    if (count := sum(each.num_sequences for each in prepared)) > settings.max_queue:
        problem = f"needs {count:,} sequences, and the limit (max_queue) is {settings.max_queue:,}."
        raise InputError(_call_field(prepared[0].request), f"{problem} Split the call.")


def check_params(request: Request, params: SamplingParams, settings: Settings) -> None:
    if len(params.stop) > (most := settings.max_stop_sequences):
        raise InputError("stop", f"has {len(params.stop):,} strings, and the limit (max_stop_sequences) is {most}.")
    if (longest := max(map(len, params.stop), default=0)) > MAX_STOP_LENGTH:
        raise InputError("stop", f"has a string of {longest:,} characters, and the limit is {MAX_STOP_LENGTH}.")
    if params.best_of > (most := settings.max_best_of):
        raise InputError("best_of", f"is {params.best_of:,}, and the limit (max_best_of) is {most}.")
    if params.best_of > 1 and params.greedy:
        raise InputError("best_of", _NEEDS_SAMPLING)
    if request.n > 1 and request.convention == "handler" and params.greedy:  # transformers refuses this too
        raise InputError("num_return_sequences", _NEEDS_SAMPLING)


def check_echoes(prompts: Sequence[PreparedRequest], settings: Settings) -> None:
    """Refuse a call whose replies would repeat or score too much of their prompts.

    Each of `n` replies may do both, so without this limit a small call could ask for gigabytes.
    `prompts` has one prepared request for each prompt, not yet one for each reply.
    """
    repeated = sum((each.request.n - 1) * len(each.echo) for each in prompts)
    if repeated > (most := settings.max_body_bytes):
        problem = f"would repeat {repeated:,} characters, and the limit (max_body_bytes) is {most:,}."
        raise InputError("echo", f"{problem} Lower n.")
    entries = 0
    for each in prompts:
        n, num_top_tokens = each.request.n, each.request.num_prompt_top_tokens
        if each.params.prompt_logprobs and (n > 1 or num_top_tokens):
            entries += n * each.params.best_of * len(each.prompt_token_ids) * max(1, num_top_tokens)
    if entries > (most := settings.max_top_tokens):
        problem = f"would give {entries:,} logprobs for the prompts, and the limit (max_top_tokens) is {most:,}."
        raise InputError("echo", f"{problem} Lower n or logprobs, or split the call.")


def _call_field(request: Request) -> str:
    """Return the name of the field that holds all of a call's prompts: `inputs` for `inputs[3]`."""
    return request.field.partition("[")[0]
