"""The tensors that a config calls for, and which of them a name in a file means."""

import re
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

from handrail.checkpoint import versions
from handrail.checkpoint.config import CheckpointConfig
from handrail.checkpoint.expert_names import renamer_of
from handrail.models import ModelConfig, facts_of, is_described, model_config

Shape = tuple[int, ...]

ATTENTION = ("flash_attention_2", "sdpa", "eager")
# The words by which transformers names the parts that take or make images, video and sound.
TOWER = re.compile(
    r"(^|_)(vision|visual|image|video|audio|speech|sound|vit|vq|vqmodel|multi_?modal|mm|projector|connector|aligner"
    r"|qformer|perceiver|resampler|merger|talker|token2wav|code2wav)(_|$)"
)
NOT_FOR_TEXT = "they are for images or sound, and text does not reach them"
# The modules that a text model may sit in. Which of them a name has depends on the class and the version that saved it.
_WRAPPERS = ("model", "language_model", "text_model", "thinker")
_NO_PART_IN_LOGITS = {
    r"(^|\.)(rotary_emb\.(inv_freq|cos_cached|sin_cached)|position_ids|(attn|attention)\.(masked_)?bias)$": (
        "they are constants, which the model computes itself"
    ),
    r"^v_head\.": "they are the value head that PPO trains beside a model",
    r"(^|\.)mtp(_layers)?\.": "they are a multi-token prediction head, which only drafts tokens",
}


@dataclass(frozen=True)
class Layout:
    """The names and shapes of a model's tensors, and the rules that match a saved name to one of them."""

    shapes: dict[str, Shape]  # includes the output layer, whether or not it is tied
    embeddings: str
    output: str
    tied: bool
    linears: frozenset[str]  # the layers that a quantised format may pack
    prefix: str = "model"
    attention: tuple[str, ...] = ATTENTION  # the implementations that the model supports, best first
    transposed: frozenset[str] = frozenset()  # GPT-2's layers keep their weights as [in, out]
    towers: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()  # patterns of the names that the model's class declares it has no use for
    # Returns two forms of a saved name: after transformers' renamings, and after it has also joined or split tensors.
    renamer: Callable[[str], tuple[str, str]] = lambda name: (name, name)

    @cached_property
    def modules(self) -> frozenset[str]:
        return frozenset(name[: dot.start()] for name in self.shapes for dot in re.finditer(r"\.", name))

    def place(self, name: str) -> str | None:
        """Return the name of the model's tensor that the saved tensor `name` loads into, or None.

        A part of a quantised layer, such as its scales, keeps its own name under that layer.
        """
        places = (self.renamer(name)[1], name)
        return next(chain(filter(self.shapes.__contains__, places), filter(self.linear_of, places)), None)

    def is_converted(self, name: str) -> bool:
        """Return whether transformers joins or splits this tensor as it loads, as it does to stack experts."""
        renamed, converted = self.renamer(name)
        return renamed != converted and converted in self.shapes

    def linear_of(self, name: str) -> str | None:
        """Return the linear layer that a tensor belongs to, or None."""
        return next((layer for dot in re.finditer(r"\.", name) if (layer := name[: dot.start()]) in self.linears), None)

    def respell(self, name: str) -> str:
        """Return a saved name with this model's wrapper prefix in place of the one that it was saved with.

        For example, `language_model.model.norm` may become `model.language_model.norm`.
        """
        inner = self._unwrapped(name)
        wrappers = self._wrappers.get(inner.partition(".")[0])
        return name if wrappers is None else wrappers + inner

    def loadable(self, name: str) -> str:
        """Return a name under which transformers will load the tensor. That is the saved name, if it works."""
        for spelling in (name, self.respell(name)):
            if place := self.place(spelling):
                is_end = place in (self.embeddings, self.output) and not self.is_converted(spelling)
                return place if is_end else spelling
        return self.respell(name)

    def why_unused(self, name: str) -> str | None:
        """Return why a tensor that the model has no place for can be left out, or None if it might change a logit."""
        spellings = {name, self.respell(name), *self.renamer(name)}
        for inner in map(self._unwrapped, spellings):
            outermost = inner.partition(".")[0]
            built = any(f"{inner}.".startswith(f"{self._unwrapped(tower)}.") for tower in self.towers)
            if built or (TOWER.search(outermost) and outermost not in self._wrappers):
                return NOT_FOR_TEXT
        reasons = _NO_PART_IN_LOGITS | dict.fromkeys(self.ignored, "transformers has no use for them in this family")
        return next((why for pattern, why in reasons.items() if any(re.search(pattern, s) for s in spellings)), None)

    def _unwrapped(self, name: str) -> str:
        """Return a name without its wrapper prefix, such as `model.language_model.`."""
        outer, _, inner = name.partition(".")
        return self._unwrapped(inner) if inner and outer in (*_WRAPPERS, self.prefix) else name

    @cached_property
    def _wrappers(self) -> dict[str, str | None]:
        """Return the wrapper prefix of each top-level module, or None for a module that occurs under two prefixes."""
        found: dict[str, str | None] = {}
        for name in self.shapes:
            inner = self._unwrapped(name)
            outermost, wrappers = inner.partition(".")[0], name.removesuffix(inner)
            found[outermost] = wrappers if found.get(outermost, wrappers) == wrappers else None
        return found


def describe_model(config: CheckpointConfig, trusted: bool) -> ModelConfig | None:
    """Return the model's description from `models`, or None if its family has none or the repo's own code runs."""
    described = is_described(config.model_type) and not config.own_class(trusted)
    model = model_config(config.to_dict()) if described else None
    if model and config.num_scores:
        model = model.as_classifier(config.num_scores, config.score_bias)
    if model is None or not config.is_wrapper:
        return model
    wrapped: ModelConfig = _in_wrapper(model, config.model_type)
    return replace(wrapped, tie_word_embeddings=config.wrapper_is_tied)


def _in_wrapper(part: Any, model_type: str) -> Any:
    """Return a text model's description, or a part of it, with the names that its modules have in a wrapper."""
    if isinstance(part, str) and part.partition(".")[0] in ("model", "lm_head"):
        own = facts_of(model_type).text_module
        return part.replace("model", own, 1) if own else versions.name_in_wrapper(part)
    if isinstance(part, tuple):
        return tuple(_in_wrapper(each, model_type) for each in part)
    if is_dataclass(part) and not isinstance(part, type):
        return replace(
            part, **{field.name: _in_wrapper(getattr(part, field.name), model_type) for field in fields(part)}
        )
    return part


def described_layout(model: ModelConfig) -> Layout:
    """Return the layout that a family's description in `models` implies."""
    shapes, tied = model.tensor_shapes(), model.tie_word_embeddings
    has_more = any(each.soft_cap or each.sinks for each in model.attentions)  # SDPA would silently ignore these
    attention = tuple(kind for kind in ATTENTION if kind != "sdpa" or not has_more)
    ignored = tuple(rf"^{re.escape(module)}\." for module in model.spare)
    layout = Layout(shapes, model.embeddings, model.output, tied, model.linears, attention=attention, ignored=ignored)
    return replace(layout, renamer=renamer_of(model)) if model.mixtures else layout
