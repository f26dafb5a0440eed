"""What llama.cpp assumes of a model in a GGUF file: about a family's layers, and about its tokenizer."""

from collections.abc import Callable
from dataclasses import dataclass

from handrail.models.config import ModelConfig


@dataclass(frozen=True, kw_only=True)
class GGUFFacts:
    """The architecture under which llama.cpp runs a family, and what that architecture can express."""

    architecture: str
    adjacent_rope: bool = False  # RoPE pairs a dimension with its neighbour, and not with the one half a head away
    rope_factors: bool = False  # a tensor may divide each of RoPE's frequencies by a factor of its own
    long_rope: bool = False  # it has LongRoPE's two lists of factors
    gelu: bool = False  # its activation is GELU, and not SiLU
    sliding_period: int = 0  # all layers slide except every nth. With 0, none does.
    no_rope_period: int = 0  # every nth layer has no RoPE
    biases: bool = False  # it reads every bias that the family's config can ask for
    multipliers: bool = False  # the file gives the factors on embeddings, scores, residuals and logits
    # With this many layers, scores are scaled by hidden_size / heads, and not by the size of a head.
    wide_scale_layers: int = 0
    never_tied: bool = False  # it needs an output layer, even one that repeats the embeddings
    whole_heads: bool = False  # the heads together must be as wide as the hidden state
    final_norm: str = "output_norm"  # this and the next are names of tensors
    mlp_norm: str = "ffn_norm"
    # Returns any other option of the model that the architecture lacks.
    unsupported: Callable[[ModelConfig], str | None] = lambda model: None


# llama.cpp's names for its two kinds of BPE.
BYTE_LEVEL, SENTENCEPIECE = "gpt2", "llama"
# If a model has this name, llama.cpp drops the whitespace after each added token but the last three of these. It fails
# unless the vocabulary has all four.
STRIPPING_NAME, STRIPPING_TOKENS = "phi3", ("</s>", "<unk>", "<s>", "<|endoftext|>")

GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
DIGIT = r"\p{N}"
_CONTRACTION, _LEAD, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _words(number: str, letter: str = r"\p{L}", letters: str = r"\p{L}") -> str:
    return "|".join((_CONTRACTION, f"{_LEAD}{letter}+", number, rf" ?[^\s{letters}\p{{N}}]+[\r\n]*", _SPACES))


def _cased_words(number: str, ending: str = "") -> str:
    words = (f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}")
    return "|".join((*words, number, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES))


@dataclass(frozen=True)
class PreTokenizer:
    """One of llama.cpp's built-in ways to split text before a byte-level BPE. A GGUF file can only name one."""

    name: str
    patterns: tuple[str, ...]  # applied in turn, and spelled as in tokenizer.json
    ignore_merges: bool = False  # a word that is in the vocabulary is taken whole


PRE_TOKENIZERS = (
    PreTokenizer("gpt-2", (GPT2_WORDS,)),
    PreTokenizer("smollm", (DIGIT, GPT2_WORDS)),
    PreTokenizer("qwen2", (_words(DIGIT),)),
    PreTokenizer("qwen35", (_words(DIGIT, r"[\p{L}\p{M}]", r"\p{L}\p{M}"),)),
    PreTokenizer("llama-bpe", (_words(DIGIT + "{1,3}"),), ignore_merges=True),
    PreTokenizer("dbrx", (_words(DIGIT + "{1,3}"),)),
    PreTokenizer("tekken", (_cased_words(DIGIT),), ignore_merges=True),
    PreTokenizer("gpt-4o", (_cased_words(DIGIT + "{1,3}", _CONTRACTION + "?"),)),
)
