"""Which tokens give a prompt its structure, and which of them open and close a turn."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from handrail.outputs.forms import Habits
from handrail.outputs.reasoning import CLOSE
from handrail.outputs.tools import format_of
from handrail.outputs.vocabulary import special_ids
from handrail.prompts.probe import AGAIN, ANSWER, CALLING, RESULT, SYSTEM, USER, Probe
from handrail.prompts.templates import INPUT, Literally

_TAG = re.compile(r"<.*\w.*>|\[.*\w.*\]")


def control_tokens(tokenizer: Any, probes: Sequence[Probe]) -> dict[str, int]:
    """Special tokens, and added ones that a template uses as markup. Any other added token is vocabulary."""
    special = special_ids(tokenizer)
    chats = ([USER, ANSWER, AGAIN], [SYSTEM, USER], [USER, CALLING, RESULT])
    rendered = "\n".join(probe.render(chat) for probe in probes for chat in chats)
    sources = "\n".join(probe.template.source for probe in probes)

    def is_markup(text: str) -> bool:
        if _TAG.fullmatch(text.strip()):
            return text in sources or text in rendered
        return bool(re.search(r"[^\w\s▁]", text) and re.search(r"[^\W_]", text)) and text in rendered

    added = tokenizer.added_tokens_decoder.items()
    return {
        token.content: id
        for id, token in added
        if token.content.strip() and (id in special or is_markup(token.content))
    }


def turn_ends(probe: Probe, controls: Mapping[str, int]) -> Iterator[str]:
    """The control token with which the template ends an assistant turn, if there is one."""
    if isinstance(probe.template, Literally):
        # It shows no answer, but ChatML and its kin close every turn alike.
        closer = _leading(probe.template.source.rpartition(INPUT)[2].lstrip(), controls)
        if closer and re.search("end|eot", closer, re.IGNORECASE):
            yield closer
    elif closer := _leading(probe.after_answer(), controls):
        yield closer


def opening_markers(probe: Probe, controls: Mapping[str, int], bos: str) -> Iterator[str]:
    """What a prompt in this template starts with, after any BOS: a control token, or else the first line."""
    for opening in probe.openings():
        if bos and opening.lstrip().startswith(bos):
            yield bos
        opening = opening.lstrip().removeprefix(bos).lstrip() if writes_bos(probe, bos) else opening.lstrip()
        marker = _leading(opening, controls) or opening.partition("\n")[0].strip()
        if len(marker) > 1 or marker in controls:
            yield marker


def user_frame(probe: Probe, controls: Mapping[str, int]) -> tuple[str, str]:
    """What the template writes before a user's text, and from its end to the start of the answer."""
    between, _, after = probe.render([USER, ANSWER, AGAIN]).partition(ANSWER["content"])[2].partition(AGAIN["content"])
    between = between.lstrip()
    return between.removeprefix(_leading(between, controls) or "").lstrip(), after.rstrip()


def writes_bos(probe: Probe, bos: str) -> bool:
    """Not so where the BOS is merely the token that opens every turn, as with SmolLM2."""
    if not bos or not probe.render([USER]).lstrip().startswith(bos):
        return False
    return probe.render([USER, ANSWER, AGAIN]).count(bos) < 3


def habits_of(probe: Probe | None, added: Mapping[str, int]) -> Habits:
    if probe is None:
        return Habits(thinks=CLOSE in added)
    # A template that shows no tools gets Handrail's tool prompt, and so its format.
    written = probe.render([USER, CALLING, RESULT]).partition(USER["content"])[2] if probe.can.tools else ""
    thinks = CLOSE in probe.template.source or CLOSE in added
    return Habits(format_of(written), thinks, probe.can.tools and probe.can.parallel_calls)


def _leading(text: str, controls: Mapping[str, int]) -> str | None:
    return max((control for control in controls if text.startswith(control.lstrip())), key=len, default=None)
