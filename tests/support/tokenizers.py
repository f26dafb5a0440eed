"""Small tokenizers of each kind that models come with. Each call returns a new one."""

import functools
import json

import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

KINDS = ("bytes", "metaspace", "legacy", "stripping", "unigram")
CONTROLS = ("<s>", "</s>", "<|open|>", "<|close|>", "[ASK]", "[/ASK]")
_CORPUS = [
    "the user asks a question and the assistant gives an answer\n\nsystem model tool",
    'hello world, what is the weather in Paris? EN END ENTER {"name": "weather", "arguments": {"city": "x"}}',
] * 3


@functools.cache
def _saved(kind):
    if kind == "bytes":
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        backend.train_from_iterator(_CORPUS, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
        return backend.to_str()
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    alphabet = [chr(code) for code in range(33, 127)]
    learner.train_from_iterator(_CORPUS, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    learnt = json.loads(learner.to_str())["model"]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"]]
    if kind == "unigram":
        model = models.Unigram([(piece, 0.0 if at < 3 else -5.0) for at, piece in enumerate(pieces)], 0, True)
    else:
        merges = [tuple(merge) for merge in learnt["merges"]]
        model = models.BPE(
            {piece: id for id, piece in enumerate(pieces)}, merges, unk_token="<unk>", byte_fallback=True
        )
    backend = Tokenizer(model)
    if kind == "legacy":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return backend.to_str()


def build(kind="bytes", template=None, *, special=CONTROLS, plain=(), around="<s> $A"):
    """`special` and `plain` are added tokens, flagged special or not. `around` is what encoding adds to a text."""
    backend = Tokenizer.from_str(_saved(kind))
    strips = {"lstrip": kind == "stripping", "rstrip": kind == "stripping", "normalized": False}
    backend.add_special_tokens([AddedToken(name, special=True, normalized=False) for name in ("<s>", "</s>")])
    backend.add_special_tokens([AddedToken(name, special=True, **strips) for name in special if "s>" not in name])
    backend.add_tokens([AddedToken(name, **strips) for name in plain])
    ends = [(name, backend.token_to_id(name)) for name in ("<s>", "</s>")]
    backend.post_processor = processors.TemplateProcessing(single=around, special_tokens=ends)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = template
    return tokenizer


def ids_of(tokenizer, text):
    return tuple(tokenizer.encode(text, add_special_tokens=False))
