"""Names the parts of a served model that no other program gets."""

from collections.abc import Collection, Iterator

from handrail.checkpoint.checkpoint import Checkpoint
from handrail.checkpoint.draft_file import DRAFT_FILE
from handrail.checkpoint.handler_code import HANDLER_FILE, has_own_code
from handrail.checkpoint.places import own_places
from handrail.core.sampling import SamplingParams
from handrail.core.settings import Settings
from handrail.export.served import ServedModel
from handrail.export.template import takes_plain_text
from handrail.repo.folder import some

_SHAPE_REPLIES = ("reply_format", "reply_keys", "return_full_text", "prompt_markers", "overflow", "fixed", "clamp")


def left_behind(
    whole: Checkpoint, served: ServedModel, adapter_id: str | None, carried: Collection[str]
) -> Iterator[str]:
    """Yield a sentence for each such part. `carried` names the sampling settings that the format holds."""
    settings, templates = served.checkpoint.settings, served.templates
    places = [*own_places(whole.files.folder), *own_places(served.checkpoint.files.folder)]
    if any(map(has_own_code, places)):
        yield f"The hooks in {HANDLER_FILE} are Python. Run that code around your calls to the other program."
    if settings.grammar:
        yield "The grammar does not travel. Send it with each request, as the other program's structured output."
    if settings.candidate_labels:
        yield "The candidate_labels do not travel, so the model writes free text and gives no scores."
    if settings.prompt_template and not takes_plain_text(settings.prompt_template):
        yield "The prompt_template has several fields, and a chat has no place for them. Fill it in and send raw text."
    elif templates.chats_differ:
        yield "The prompt_template applies only to strings, as wrap_chats is false. The export formats chats."
    if settings.system_prompt and not templates.for_chats:
        yield "The system prompt needs a chat template. Start each prompt with it and an empty line."
    neutral = SamplingParams()
    changed = (name for name in settings.sampling_defaults if getattr(served.params, name) != getattr(neutral, name))
    if names := [name for name in changed if name not in carried]:
        yield f"This format has no default for {some(names, 9)}. Send it with each request, where that is possible."
    if names := [name for name in _SHAPE_REPLIES if getattr(settings, name) != Settings.model_fields[name].default]:
        yield f"Only Handrail applies these settings: {some(names, 9)}."
    if others := [name for name in whole.adapters if name != adapter_id]:
        yield f"Named adapters are not included ({some(others)}). Export each one with --adapter-id."
    if settings.quantize in ("int4", "int8") and not served.checkpoint.config.quantization:
        yield "The setting quantize rounds only as Handrail loads. `handrail tune --quantize` stores such weights."
    if served.checkpoint.drafts:
        yield f"The draft table, {DRAFT_FILE}, speeds up only Handrail. It changes no answer."
    if settings.draft_model:
        yield "The draft_model speeds up only Handrail. It changes no answer."
