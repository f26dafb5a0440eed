"""Describes a tokenizer in GGUF's keys, and splits text by the rules that llama.cpp takes from those keys."""

import json
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers

from handrail.core.errors import ExportError
from handrail.export.gguf.architecture import INSTEAD, Value
from handrail.export.served import ServedModel
from handrail.models import gguf as known
from handrail.outputs.detokenizer import special_token_ids

_SPACE = "▁"
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
END_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass(frozen=True)
class GGUFVocabulary:
    """A tokenizer as llama.cpp sees it."""

    keys: dict[str, Value]  # without "tokenizer.ggml.", which starts each
    model_name: str  # llama.cpp takes one rule from the model's name
    bos: str  # the text of the BOS if llama.cpp adds that to each prompt, and otherwise empty
    splitter: Any  # a tokenizer of the tokenizers package, with only the rules that llama.cpp has
    warnings: tuple[str, ...]

    def encode(self, text: str) -> list[int]:
        """Return the ids of a prompt, which gets a BOS if the file asks for one."""
        return list(self.splitter.encode(self.bos + text).ids)


def describe_vocabulary(served: ServedModel, prompts: Sequence[tuple[str, tuple[int, ...]]]) -> GGUFVocabulary:
    """Raise ExportError if llama.cpp has no such tokenizer. `prompts` are texts with the ids that they should get."""
    tokenizer = served.checkpoint.tokenizer
    backend: Any = getattr(tokenizer, "backend_tokenizer", None)
    pipeline = json.loads(backend.to_str()) if backend else {}
    if (model := pipeline.get("model", {})).get("type") != "BPE":
        raise _unsupported(f"is of the kind {model.get('type', type(tokenizer).__name__)}, and not a BPE")
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    is_byte_level = any(step["type"] == "ByteLevel" for step in _steps(pipeline["pre_tokenizer"]))
    tokens, types = _tokens(served, backend, model["vocab"], is_byte_level)
    keys: dict[str, Value] = {"tokens": tokens, "token_type": [int(each) for each in types]}

    added = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    strips = any(token.rstrip for token in added.values()) and set(known.STRIPPING_TOKENS) <= set(tokens)
    splitter = Tokenizer(backend.model)
    splitter.add_tokens(
        [
            AddedToken(text, normalized=False, rstrip=strips and text not in known.STRIPPING_TOKENS[1:])
            for text, kind in zip(tokens, types, strict=True)
            if kind in (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
        ]
    )
    if is_byte_level:
        splitter.pre_tokenizer = backend.pre_tokenizer
        merges = merges or [[_SPACE, _SPACE]]  # llama.cpp needs one, and this applies to no byte-level text
        keys |= {"model": known.BYTE_LEVEL, "pre": _pre_tokenizer(pipeline), "merges": list(map(" ".join, merges))}
    elif types.count(TokenType.BYTE) == 256 and _SPACE in json.dumps(pipeline["decoder"], ensure_ascii=False):
        keys |= {"model": known.SENTENCEPIECE, "scores": _scores(tokens, merges)}
        keys["add_space_prefix"] = _choose_space_prefix(splitter, prompts)
    else:
        raise _unsupported("is neither a byte-level BPE nor SentencePiece's BPE with byte fallback")

    bos = tokenizer.bos_token_id
    starts = all(ids[0] == bos for _, ids in prompts) if prompts else served.templates.formatted_prefix == (bos,)
    adds_bos = starts and not served.templates.turn_opener
    keys |= {"add_bos_token": adds_bos, "add_eos_token": False, **_special_ids(served)}
    name = known.STRIPPING_NAME if strips else "Exported by Handrail"
    warnings = tuple(_warnings(served, pipeline))
    return GGUFVocabulary(keys, name, tokenizer.bos_token if adds_bos else "", splitter, warnings)


def _tokens(
    served: ServedModel, backend: Any, vocabulary: Mapping[str, int], is_byte_level: bool
) -> tuple[list[str], list[TokenType]]:
    """Return the text and the type of each row of the embeddings. A row without a token gets a made-up one."""
    tokenizer, added = served.checkpoint.tokenizer, backend.get_added_tokens_decoder()
    special, texts = special_token_ids(tokenizer), {number: text for text, number in vocabulary.items()}
    tokens, types = [], []
    for number in range(served.checkpoint.vocab_size):
        text = added[number].content if number in added else texts.get(number)
        if text is None:
            text, kind = f"[PAD{number}]", TokenType.UNUSED
        elif not is_byte_level and _BYTE.fullmatch(text):
            kind = TokenType.BYTE
        elif number in added and number in special:
            kind = TokenType.CONTROL
        elif number in added and (is_byte_level or _SPACE not in text):  # such spaces come from merges
            kind = TokenType.USER_DEFINED
        else:
            kind = TokenType.NORMAL
        tokens.append(text)
        types.append(kind)
    return tokens, types


def _steps(stage: Mapping[str, Any] | None) -> list[Mapping[str, Any]]:
    """Return the steps of a normalizer or a pre-tokenizer in tokenizer.json."""
    if stage and stage["type"] == "Sequence":
        return [step for each in stage.get("pretokenizers", stage.get("normalizers")) for step in _steps(each)]
    return [stage] if stage else []


def _pre_tokenizer(pipeline: Mapping[str, Any]) -> str:
    """Return llama.cpp's name for the way in which a byte-level tokenizer splits text into words."""
    patterns = []
    for step in _steps(pipeline["pre_tokenizer"]):
        if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
            patterns += [known.GPT2_WORDS] if step["use_regex"] else []
        elif step["type"] == "Digits" and step["individual_digits"]:
            patterns.append(known.DIGIT)
        elif step["type"] == "Split" and (step["behavior"], step["invert"]) in (("Isolated", False), ("Removed", True)):
            patterns.append(step["pattern"].get("Regex", "").replace("\r", r"\r").replace("\n", r"\n"))
        else:
            raise _unsupported(f"has a step {step['type']} with options that llama.cpp lacks")
    if not (fitting := [each for each in known.PRE_TOKENIZERS if each.patterns == tuple(patterns)]):
        raise _unsupported("splits words by a pattern for which Handrail knows no name in llama.cpp")
    return max(fitting, key=lambda each: each.ignore_merges == pipeline["model"]["ignore_merges"]).name


def _scores(tokens: Sequence[str], merges: Sequence[Sequence[str]]) -> list[float]:
    """Return scores by which SentencePiece, which joins the pair with the best result first, follows the merges."""
    ranks: dict[str, int] = {}
    for pair in merges:
        ranks.setdefault("".join(pair), len(ranks))
    return [-float(ranks.get(token, len(ranks))) for token in tokens]


def _choose_space_prefix(splitter: Any, prompts: Sequence[tuple[str, tuple[int, ...]]]) -> bool:
    """Decide whether a space goes before the text, and set `splitter` to that.

    llama.cpp puts it either after every control token or nowhere, so the choice that gives more of the ids is taken.
    """

    def matches(prefix: bool) -> int:
        steps = [normalizers.Prepend(_SPACE)] if prefix else []
        splitter.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
        return sum(sum(map(operator.eq, splitter.encode(text).ids, ids)) for text, ids in prompts)

    matches(best := max((True, False), key=matches))
    return best


def _special_ids(served: ServedModel) -> dict[str, Value]:
    tokenizer = served.checkpoint.tokenizer
    roles = {"bos": tokenizer.bos_token_id, "unknown": tokenizer.unk_token_id, "padding": tokenizer.pad_token_id}
    ids = {f"{role}_token_id": number for role, number in roles.items() if number is not None}
    keys: dict[str, Value] = {key: number for key, number in ids.items() if number < served.checkpoint.vocab_size}
    keys |= dict(zip(END_KEYS, served.end_tokens, strict=False))
    return keys | {"eos_token_ids": list(served.end_tokens)}  # only Ollama reads this list


def _warnings(served: ServedModel, pipeline: Mapping[str, Any]) -> Iterator[str]:
    if more := served.end_tokens[len(END_KEYS) :]:
        names = ", ".join(map(served.checkpoint.tokenizer.convert_ids_to_tokens, more))
        yield f"A GGUF file names three end tokens. Ollama also stops at {names}, and llama.cpp may not."
    if changes := {step["type"] for step in _steps(pipeline["normalizer"])} - {"Prepend", "Replace"}:
        yield f"The tokenizer normalises text ({', '.join(sorted(changes))}), and the file does not. Do so first."


def _unsupported(problem: str) -> ExportError:
    return ExportError(f"No GGUF can be written, as the model's tokenizer {problem}. {INSTEAD}")
