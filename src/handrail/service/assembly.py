"""The steps from a path and settings to a running service. Only this module chooses a runner, and falls back."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack, closing, nullcontext
from dataclasses import asdict, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from handrail.checkpoint.checkpoint import Checkpoint
from handrail.checkpoint.sources import describe_sources
from handrail.core import faults
from handrail.core.errors import HandrailError, LoadError
from handrail.core.runner import BLOCK_SIZE, DraftModel, Runner, RunnerCapabilities
from handrail.opening.checkpoint import open_checkpoint
from handrail.planning.cache_layout import CacheSize, fused_layout
from handrail.planning.hardware import Hardware, this_machine
from handrail.planning.memory import MemoryEstimate, estimate_memory
from handrail.planning.option import LoadOption, Quantize
from handrail.planning.plan import Plan, make_plan
from handrail.prompts.prompter import Prompter
from handrail.service.local import LocalService

if TYPE_CHECKING:
    from handrail.media.loading import AnyVision

logger = logging.getLogger(__name__)


def load_service(path: str, arguments: Mapping[str, Any]) -> LocalService:
    return start(open_checkpoint(path, arguments))


def machine_for(checkpoint: Checkpoint) -> Hardware:
    device = checkpoint.settings.device
    return this_machine(look_for_gpus=device in ("auto", "cuda"), look_for_mps=device == "mps")


def plan_for(checkpoint: Checkpoint, hardware: Hardware | None = None) -> Plan:
    estimate = replace(_estimate(checkpoint), draft=_estimate(checkpoint.draft) if checkpoint.draft else None)
    return make_plan(estimate, hardware or machine_for(checkpoint), checkpoint.settings)


def start(checkpoint: Checkpoint, plan: Plan | None = None) -> LocalService:
    """Load the model by the plan's best option, and return its service.

    If memory runs out, the next option that needs less is tried. If FlashAttention fails, the same option is tried
    without it. If the model overflows a float16 that no setting asked for, it is planned again without that type. Any
    other failure is raised.
    """
    plan = plan or plan_for(checkpoint)  # a model that cannot fit is refused before its gigabytes are fetched
    checkpoint = checkpoint.download()
    for note in (describe_sources(checkpoint), *checkpoint.notes, *plan.notes):
        logger.info("%s", note)
    options, passed_over, too_large = list(plan.options), list[str](), list[LoadOption]()
    while options:
        option = options.pop(0)
        if option.obstacle:
            passed_over.append(f"{option}: {option.obstacle}.")
            continue
        if any(map(option.needs_as_much_as, too_large)):
            continue
        _announce(checkpoint, option, passed_over)
        try:
            service = _serve(checkpoint, option, passed_over)
        except Exception as error:
            if faults.is_out_of_memory(error):
                passed_over.append(f"{option}: ran out of memory ({faults.describe(error)}).")
                too_large.append(option)
            elif _overflows_unasked(error, option, checkpoint):
                passed_over.append(f"{option}: gave logits that are not numbers.")
                options = list(plan.without_float16(checkpoint.settings).options)
            elif option.attention == "flash_attention_2" and faults.is_flash_attention(error):
                passed_over.append(f"{option}: failed ({faults.describe(error)}).")
                options = [_without_flash(each, checkpoint) for each in (option, *options)]
            elif isinstance(error, HandrailError):
                raise
            else:
                raise LoadError(f"{checkpoint.name} failed to load as {option}. {faults.describe(error)}") from error
        else:
            _announce_capacity(service.engine.capabilities, checkpoint.settings.max_batch_size)
            return service
        logger.warning("%s", passed_over[-1])
        faults.free_memory()
    lines = "".join(f"\n  {line}" for line in passed_over)
    raise LoadError(f"Memory ran out on every way to load the model:{lines}\nUse a machine with more memory.")


def choose_runner(
    checkpoint: Checkpoint, model: Any | None, quantize: Quantize = "none", cache_of: Runner | None = None
) -> Runner:
    """Build the `fused` runner if there is no transformers `model`, and otherwise one of the torch runners.

    Each is imported only when it is chosen, as that takes seconds. With `cache_of`, the new runner serves a copy of
    that runner's model, and shares its cache.
    """
    if model is None:
        from handrail.runners.fused.runner import FusedRunner

        return FusedRunner(checkpoint, quantize, cache_of)

    from handrail.service import torch_runners

    return torch_runners.build_runner(checkpoint, model, cache_of)


def _serve(checkpoint: Checkpoint, option: LoadOption, passed_over: list[str]) -> LocalService:
    """Load the model by one option. This is a function of its own so that a failed attempt's memory is freed."""
    checkpoint, option, vision = _load_vision(checkpoint, option)
    with ExitStack() as on_failure, vision.reserve_memory() if vision else nullcontext():
        # The tower and a draft model come first, as the target's KV cache may take all the memory that is left.
        drafts = option.draft and _load(checkpoint.draft or checkpoint, option.draft)
        drafter = None
        if option.draft and checkpoint.draft:
            drafter = on_failure.enter_context(closing(choose_runner(checkpoint.draft, drafts, option.draft.quantize)))
        runner = on_failure.enter_context(closing(_target_runner(checkpoint, option, vision)))
        if option.draft and not checkpoint.draft and runner.capabilities.paged:
            drafter = choose_runner(checkpoint, drafts, option.draft.quantize, cache_of=runner)
        on_failure.pop_all()
    draft_model = _draft_model(checkpoint, runner, drafter) if option.draft else None
    plan = option.as_json() | _described(runner.capabilities) | {"passed_over": list(passed_over)}
    return LocalService(checkpoint, runner, plan, draft_model, vision)


def _described(capabilities: RunnerCapabilities) -> dict[str, Any]:
    """Return what `/info` says of a runner: its name, its parts, and its times for 1, 2, 4... tokens."""
    seconds = capabilities.step_seconds
    sizes = (2**power for power in range((len(seconds) - 1).bit_length() if seconds else 0))
    return {
        "runner": capabilities.name,
        "parts": [asdict(part) for part in capabilities.parts],
        "step_seconds": {str(size): round(seconds[size], 5) for size in sizes},
    }


def _target_runner(checkpoint: Checkpoint, option: LoadOption, vision: "AnyVision | None") -> Runner:
    if not (vision and checkpoint.generic_images):
        return choose_runner(checkpoint, _load(checkpoint, option), option.quantize)
    from handrail.service import torch_runners

    return torch_runners.build_image_runner(checkpoint, _load(checkpoint, option))


def processor_prompt(checkpoint: Checkpoint) -> str:
    """Return the prompt that the model's processor writes, if the model takes each image alone. Otherwise return "".

    It tells before the model is loaded what `Prompter.uses_processor_prompt` tells afterwards.
    """
    if checkpoint.tower is None or not checkpoint.generic_images:
        return ""
    if Prompter(checkpoint.tokenizer, checkpoint.settings).has_chat_template:
        return ""
    try:
        from handrail.media.loading import read_own_prompt

        return read_own_prompt(checkpoint)
    except Exception:  # the load reports why the processor fails
        return ""


def _load_vision(checkpoint: Checkpoint, option: LoadOption) -> "tuple[Checkpoint, LoadOption, AnyVision | None]":
    """Load the vision tower, and return the checkpoint, the option and the tower.

    If the tower cannot be loaded, it is None and only text is served. The checkpoint's `no_images` then gives the
    cause.
    """
    if checkpoint.tower is None:
        return checkpoint, option, None
    cause = "it fits in this machine's memory only without its vision tower. Use a machine with more"
    if option.fused and checkpoint.generic_images:
        cause = "the runner fused reads only the text of this family. Set runner to packed"
    elif option.tower_bytes != 0:
        try:
            from handrail.media.loading import load_vision

            return checkpoint, option, load_vision(checkpoint, option)
        except Exception as error:
            if faults.is_out_of_memory(error):
                raise
            logger.debug("The vision tower failed to load.", exc_info=True)
            reason = str(error) if isinstance(error, HandrailError) else faults.describe(error)
            cause = f"its vision tower or processor failed to load. {reason.rstrip('.')}"
        faults.free_memory()
    logger.warning("Only text is served, and images are refused: %s.", cause)
    return replace(checkpoint, no_images=cause), replace(option, tower_bytes=0), None


def _draft_model(checkpoint: Checkpoint, target: Runner, drafter: Runner | None) -> DraftModel | None:
    if drafter and drafter.capabilities.paged and target.capabilities.paged:
        own = checkpoint.draft or checkpoint
        context_length = min(own.context_length, drafter.capabilities.num_blocks * BLOCK_SIZE)
        return DraftModel(drafter, own is checkpoint, own.vocab_size, checkpoint.vocab_size, context_length)
    logger.warning("draft_model has no effect, as the model or its draft has a cache in which no draft can be undone.")
    if drafter:
        drafter.close()
    return None


def _estimate(checkpoint: Checkpoint) -> MemoryEstimate:
    if missing := [package for package in ("llvmlite", "xxhash") if not find_spec(package)]:  # a GPU needs neither
        return estimate_memory(checkpoint, {}, f"it needs {' and '.join(missing)}, which pip can install")
    from handrail.runners.fused.support import decline_reason, description_of, kv_dtype, weight_bytes

    formats: tuple[Quantize, ...] = ("none", "int8", "int4")
    wanted = checkpoint.settings.runner in ("auto", "fused")
    declines = decline_reason(checkpoint) if wanted else None
    offered = formats if wanted and not declines else ()
    estimate = estimate_memory(checkpoint, {each: weight_bytes(checkpoint, each) for each in offered}, declines)
    layouts = ((each, fused_layout(description_of(checkpoint), kv_dtype(checkpoint, each))) for each in offered)
    return replace(estimate, fused_caches=dict(layouts))


def _load(checkpoint: Checkpoint, option: LoadOption) -> Any | None:
    """Return the transformers model for an option, or None for `fused`, which reads the weights itself."""
    if option.fused:
        return None
    from handrail.service import torch_runners

    return torch_runners.load_transformers_model(checkpoint, option)


def _announce(checkpoint: Checkpoint, option: LoadOption, passed_over: list[str]) -> None:
    logger.info("Loading %s: %s (%s).", checkpoint.name, option, option.memory)
    lines = "".join(f"\n  {line}" for line in passed_over)
    if option.costs:
        logger.warning(
            "FALLBACK: the model is loaded as %s. That %s. Set fallback = false to stop instead. Passed over:%s",
            option,
            ", and ".join(option.costs),
            lines,
        )
    elif passed_over:
        logger.info("Passed over:%s", lines)


def _announce_capacity(runner: RunnerCapabilities, max_batch_size: int) -> None:
    size = CacheSize(runner.num_blocks, runner.num_window_blocks, runner.num_states)
    sequences = size.max_sequences(min(max_batch_size, runner.max_sequences or max_batch_size))
    logger.info("The KV cache holds %d tokens, and up to %d requests run at once.", size.num_tokens, sequences)
    if size.num_states and sequences < max_batch_size:
        logger.warning(
            "Only %d requests run at once, where max_batch_size is %d, as each needs room for the state of the model's "
            "recurrent layers. For more, set quantize, lower cache_tokens or use a machine with more memory.",
            sequences,
            max_batch_size,
        )


def _overflows_unasked(error: Exception, option: LoadOption, checkpoint: Checkpoint) -> bool:
    is_unasked = option.dtype == "float16" and checkpoint.settings.dtype == "auto"
    return is_unasked and isinstance(error.__cause__, FloatingPointError)


def _without_flash(option: LoadOption, checkpoint: Checkpoint) -> LoadOption:
    if option.attention != "flash_attention_2":
        return option
    return replace(option, attention=checkpoint.layout.attention[1])
