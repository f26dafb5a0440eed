"""Which major version of transformers tokenised a model's training data, and how version 5 reads a tokenizer's files.

Version 4 runs tokenizer.json as it is, but lets `add_bos_token` overrule it. Version 5 ignores that setting, and its
tokenizer classes keep only the file's vocabulary and merges: each has its own rules for normalising and splitting text.
So the same files can give other token ids, as after `</s>` in Llama 2 and on digits in SmolLM2. Those rules are
written out here, and work under either installed version.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from handrail.checkpoint import versions
from handrail.checkpoint.adapter_config import FILE
from handrail.checkpoint.places import own_places
from handrail.repo.folder import Folder, read_start

SETTINGS = "tokenizer_config.json"
# The line of a model card in which Trainer ("Transformers 5.1.0") and TRL ("Transformers: 5.1.0") note the version.
VERSION_IN_CARD = re.compile(rb"^[-*] +Transformers:? +([45])\.\d", re.MULTILINE)
# For these families, version 5 runs tokenizer.json as it is, whichever class the tokenizer's settings name.
AS_SAVED = frozenset({
    "aria", "beam", "bigbird_pegasus", "ernie4_5", "ernie4_5_moe", "flex_olmo", "fuyu", "glm", "glm4", "glm4_moe",
    "glm4_moe_lite", "glm4v", "glm4v_moe", "got_ocr2", "gpt_bigcode", "granite", "granitemoe", "granitemoehybrid",
    "granitemoeshared", "hyperclovax", "internlm3", "iquestcoder", "jamba", "kimi_k25", "kimi_linear", "kosmos-2",
    "llava", "llava_next", "mimo_v2_flash", "minicpm3", "minicpm_ocr", "minicpmv4_6", "minicpmv4_7", "minimax_m2",
    "ministral", "ministral3", "mistral", "mistral3", "mistral_large4", "mixtral", "modernbert-decoder", "molmo2",
    "nemotron", "olmo2", "olmo3", "olmo_hybrid", "paddleocr_vl", "persimmon", "phi3", "phimoe", "pix2struct",
    "smolvlm", "stablelm", "vipllava", "xlm-roberta-xl",
})  # fmt: skip
# For these families, version 5 takes this tokenizer class, whichever class the settings name.
_OWN_CLASS = {"qwen2": "Qwen2", "qwen3_5": "Qwen3_5", "qwen3_5_moe": "Qwen3_5", "qwen3_5_moe_text": "Qwen3_5"}
_QWEN_LETTERS = {"Qwen2": (r"\p{L}", r"\p{L}"), "Qwen3_5": (r"[\p{L}\p{M}]", r"\p{L}\p{M}")}
# The classes that, in version 4, let add_bos_token overrule tokenizer.json. The others ignore it.
_BOS_BY_SETTING = ("Llama", "CodeLlama", "Gemma", "GPTNeoX", "Cohere")
_NFC = {"type": "NFC"}
_SPACE = "▁"


class Splitting(NamedTuple):
    """The parts of tokenizer.json, beside its vocabulary, that decide a text's tokens."""

    normalizer: Any
    pre_tokenizer: Any
    ignore_merges: bool = False

    def written_into(self, pipeline: Mapping[str, Any]) -> dict[str, Any]:
        """Return the values of a tokenizer.json with these rules in place of its own."""
        model = pipeline["model"] | {"ignore_merges": self.ignore_merges}
        return {**pipeline, "normalizer": self.normalizer, "pre_tokenizer": self.pre_tokenizer, "model": model}


def splitting_of(backend: Any) -> Splitting:
    """Return a loaded tokenizer's rules for splitting text. `trim_offsets` changes no token, so it is always true."""
    states = (b"null" if part is None else part.__getstate__() for part in (backend.normalizer, backend.pre_tokenizer))
    parts = [json.loads(state.replace(b'"trim_offsets":false', b'"trim_offsets":true')) for state in states]
    return Splitting(parts[0], parts[1], getattr(backend.model, "ignore_merges", False))


def trained_under(places: Sequence[Folder]) -> int | None:
    """Return the major version of transformers whose token ids the model has learnt, or None if its files do not tell.

    `places` are the model's folders, nearest first, and then its base's.
    """
    own = list(own_places(places[0]))
    if any(saved_by_5(place.json(SETTINGS)) for place in own):
        return 5
    if FILE not in places[0]:  # a publisher's config.json says little, as it may only have been converted
        return next(_versions_in_cards(own), 4)
    configs = (place.json(name) for place in own for name in ("config.json", "generation_config.json"))
    noted = {str(config.get("transformers_version")).partition(".")[0] for config in configs}
    if "5" in noted:
        return 5
    if "4" in noted or _saved_by_4(own, [place for place in places if place not in own]):
        return 4
    if carded := next(_versions_in_cards(own), None):
        return carded
    # No peft before 0.18 works with transformers 5, and every one from 0.19 on came out after it.
    release = versions.peft_release(places[0].json(FILE).get("peft_version")) or (0, 18)
    return 4 if release < (0, 18) else 5 if release > (0, 18) else None


def saved_by_5(settings: Mapping[str, Any]) -> bool:
    """Return whether transformers 5 wrote this tokenizer_config.json, and so put its rules into tokenizer.json."""
    return "backend" in settings


def _saved_by_4(own: Sequence[Folder], others: Sequence[Folder]) -> bool:
    """Return whether training saved tokenizer settings that differ from the base's. A mere copy shows no version.

    The caller has already ruled out that transformers 5 saved them.
    """
    ours, theirs = (next((it.json(SETTINGS) for it in places if SETTINGS in it), {}) for places in (own, others))
    return bool(ours) and ours | {"chat_template": None} != theirs | {"chat_template": None}


def _versions_in_cards(places: Sequence[Folder]) -> Iterator[int]:
    for place in places:
        if "README.md" in place and (found := VERSION_IN_CARD.search(read_start(place.file("README.md")))):
            yield int(found[1])


def adds_bos_in_4(settings: Mapping[str, Any]) -> bool | None:
    """Return whether version 4 starts a text with BOS, or None if it leaves that to tokenizer.json."""
    follows_setting = str(settings.get("tokenizer_class")).startswith(_BOS_BY_SETTING) and "add_bos_token" in settings
    return bool(settings["add_bos_token"]) if follows_setting else None


def rules_of_5(backend: Any, settings: Mapping[str, Any], model_type: str) -> tuple[Splitting, bool | None]:
    """Return how version 5 splits text with these files, and whether it adds a BOS (None if tokenizer.json decides)."""
    saved = splitting_of(backend)
    named = str(settings.get("tokenizer_class")).removesuffix("Fast").removesuffix("Tokenizer")
    kind = _OWN_CLASS.get(model_type, named)
    if model_type in AS_SAVED or type(backend.model).__name__ != "BPE":
        return saved, None
    prefix = settings.get("add_prefix_space")
    byte_level = {"type": "ByteLevel", "add_prefix_space": bool(prefix), "trim_offsets": True, "use_regex": True}
    if kind == "CodeLlama" or (kind == "Llama" and "ByteLevel" not in json.dumps(saved.pre_tokenizer)):
        scheme = "never" if prefix is False else "always" if kind == "Llama" and settings.get("legacy") else "first"
        metaspace = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": scheme, "split": False}
        return Splitting(None, metaspace), True if kind == "CodeLlama" else None
    if kind == "GPT2":
        return Splitting(None, byte_level), None
    if kind == "GPTNeoX":
        return Splitting(_NFC, byte_level), False
    if kind == "Cohere":
        return Splitting(_NFC, _in_turn({"type": "Digits", "individual_digits": True}, byte_level)), None
    if kind in _QWEN_LETTERS:
        words = _split({"Regex": _qwen_pattern(*_QWEN_LETTERS[kind])}, "Isolated")
        return Splitting(_NFC, _in_turn(words, byte_level | {"use_regex": False})), None
    if kind == "Gemma":
        spaces = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
        return Splitting(spaces, _split({"String": " "}, "MergedWithPrevious")), None
    return saved, None


def _qwen_pattern(letter: str, letters: str) -> str:
    contraction, word = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", rf"[^\r\n\p{{L}}\p{{N}}]?{letter}+"
    punctuation, spaces = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*", r"\s*[\r\n]+|\s+(?!\S)|\s+"
    return "|".join((contraction, word, r"\p{N}", punctuation, spaces))


def _split(pattern: Mapping[str, str], behavior: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": False}


def _in_turn(*steps: Mapping[str, Any]) -> dict[str, Any]:
    return {"type": "Sequence", "pretokenizers": list(steps)}
