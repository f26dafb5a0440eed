"""An adapter on its base's tokenizer gets the ids of the transformers that trained it.

Each case has the tokens that each version gives. A run checks its installed version's against AutoTokenizer, and both
against Handrail, so the two test suites together check them all.
"""

import json
import shutil
from contextlib import closing

import pytest
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from handrail.checkpoint.config import read_config
from handrail.checkpoint.tokenizer import load_tokenizer
from handrail.checkpoint.tokenizer_versions import AS_SAVED, trained_under
from handrail.checkpoint.versions import IS_5
from handrail.core.prompt import RawText
from handrail.core.request import Request
from handrail.core.sampling import SamplingParams
from handrail.repo.folder import Folder
from handrail.repo.locate import open_repo
from handrail.service.assembly import load_service
from tests.support.families import FAMILIES
from tests.support.uploads import edit_json, small, upload_adapter

INSTALLED = 5 if IS_5 else 4
PEFT = {4: "0.15.1", 5: "0.19.0"}
SPECIAL = ["<unk>", "<s>", "</s>"]


def bpe(letters, merges, **options):
    pieces = [*SPECIAL, *letters, *map("".join, merges)]
    return Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, merges, **options))


def sentencepiece():
    """As Llama 2 and Phi-3 have it: each run of text gets a space in front, and the whole a BOS."""
    backend = bpe("▁[]Iab", [("▁", "["), ("▁", "a")], unk_token="<unk>")
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return backend


def byte_level(first_step=None):
    """As SmolLM2 has it: digits are split off before anything else."""
    backend = bpe(sorted(pre_tokenizers.ByteLevel.alphabet()), [("Ġ", "Ġ"), ("1", "2"), ("Ġ", "12")])
    steps = [first_step or pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(False)]
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    return backend


def in_pairs():
    return byte_level(pre_tokenizers.Split(Regex(r"\d\d"), "isolated"))


LLAMA = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False}
GPT2 = {"tokenizer_class": "GPT2Tokenizer"}
CHAT, DIGITS = "<s>[I]a</s>a", "a  12"
WITH_SPACES = "<s> <s> ▁[ I ] a </s> ▁a"
# The family, its tokenizer.json and settings, a text, and its tokens under transformers 4 and 5.
CASES = {
    "Llama 2": ("llama", sentencepiece, LLAMA, CHAT, WITH_SPACES, "<s> <s> [ I ] a </s> a"),
    "legacy": ("llama", sentencepiece, LLAMA | {"legacy": True}, CHAT, WITH_SPACES, WITH_SPACES),
    "a leading space": ("llama", sentencepiece, LLAMA, " a", "<s> ▁ ▁a", "<s> ▁a"),
    "Mistral": ("mistral", sentencepiece, LLAMA, CHAT, WITH_SPACES, WITH_SPACES),
    "Phi-3": ("phi3", sentencepiece, LLAMA | {"add_bos_token": False}, "a", "▁a", "<s> ▁a"),
    "Gemma": ("gemma", sentencepiece, {"tokenizer_class": "GemmaTokenizer"}, "a a", "<s> ▁a ▁a", "<s> a ▁a"),
    "SmolLM2": ("llama", byte_level, GPT2, DIGITS, "a ĠĠ 1 2", "a Ġ Ġ12"),
    "Granite": ("granite", byte_level, GPT2, DIGITS, "a ĠĠ 1 2", "a ĠĠ 1 2"),
    "no class": ("llama", byte_level, {"tokenizer_class": "PreTrainedTokenizerFast"}, DIGITS, "a ĠĠ 1 2", "a ĠĠ 1 2"),
    "bytes": ("llama", byte_level, LLAMA | {"add_bos_token": False}, DIGITS, "a ĠĠ 1 2", "a ĠĠ 1 2"),
    "Qwen2": ("qwen2", in_pairs, {"tokenizer_class": "PreTrainedTokenizerFast"}, DIGITS, "a ĠĠ 12", "a Ġ Ġ 1 2"),
    "NeoX": ("gpt_neox", byte_level, {"tokenizer_class": "GPTNeoXTokenizer"}, DIGITS, "a ĠĠ 1 2", "a Ġ Ġ12"),
    "Cohere": ("cohere", in_pairs, {"tokenizer_class": "CohereTokenizer"}, DIGITS, "<s> a ĠĠ 12", "a ĠĠ 1 2"),
}


def write_base(folder, case):
    family, build, settings, *_ = CASES[case]
    folder.mkdir(exist_ok=True)
    backend = build()
    backend.add_special_tokens([AddedToken(name, normalized=False) for name in SPECIAL])
    backend.save(str(folder / "tokenizer.json"))
    named = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    extra = {"add_bos_token": True} if family == "cohere" else {}
    (folder / "tokenizer_config.json").write_text(json.dumps(named | settings | extra))
    if not (folder / "config.json").exists():
        (folder / "config.json").write_text(json.dumps({"model_type": family}))


def places_of(tmp_path, peft_version, files=None):
    (adapter := tmp_path / "adapter").mkdir(exist_ok=True)
    for name, content in {"adapter_config.json": {"peft_version": peft_version}, **(files or {})}.items():
        (adapter / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return [Folder(open_repo(str(tmp_path / name))) for name in ("adapter", "base")]


def tokens_of(tokenizer, text):
    return " ".join(tokenizer.convert_ids_to_tokens(id) for id in tokenizer.encode(text))


def served(places):
    return load_tokenizer(places, read_config(places[-1], None, False, []), False, [])


@pytest.mark.parametrize("case", CASES)
def test_the_ids_are_those_of_the_version_that_trained(case, tmp_path):
    write_base(tmp_path / "base", case)
    text, expected = CASES[case][3], dict(zip((4, 5), CASES[case][4:], strict=True))
    assert tokens_of(transformers.AutoTokenizer.from_pretrained(tmp_path / "base"), text) == expected[INSTALLED]
    for version, tokens in expected.items():
        assert tokens_of(served(places_of(tmp_path, PEFT[version])), text) == tokens


@pytest.mark.parametrize("case", ["Llama 2", "Phi-3", "SmolLM2"])
def test_a_tokenizer_that_training_saved_outweighs_pefts_version(case, tmp_path):
    write_base(tmp_path / "base", case)
    oracle, text = transformers.AutoTokenizer.from_pretrained(tmp_path / "base"), CASES[case][3]
    oracle.save_pretrained(tmp_path / "adapter")
    assert tokens_of(served(places_of(tmp_path, PEFT[5])), text) == tokens_of(oracle, text)


def test_a_copy_of_the_bases_files_is_read_as_training_read_them(tmp_path):
    write_base(tmp_path / "base", "SmolLM2")
    shutil.copytree(tmp_path / "base", tmp_path / "adapter", ignore=shutil.ignore_patterns("config.json"))
    assert tokens_of(served(places_of(tmp_path, PEFT[5])), DIGITS) == CASES["SmolLM2"][5]


@pytest.mark.once
@pytest.mark.parametrize(
    ("peft_version", "files", "version"),
    [
        (None, {}, 4),
        ("0.18.1", {}, None),
        ("main", {}, None),
        ("0.19.1.dev0@1a2b3c", {}, 5),
        ("0.18.1", {"README.md": "### Framework versions\n\n- PEFT 0.18.1\n- Transformers 5.0.0\n"}, 5),
        ("0.20.0", {"README.md": "- TRL: 0.26.0\r\n- Transformers: 4.57.3\r\n"}, 4),
        ("0.18.1", {"generation_config.json": {"transformers_version": "5.1.0"}}, 5),
        ("0.20.0", {"config.json": {"transformers_version": "4.57.3"}, "README.md": "- Transformers 5.0.0"}, 4),
        ("0.18.1", {"tokenizer_config.json": {"backend": "tokenizers"}}, 5),
    ],
)
def test_what_tells_the_version(tmp_path, peft_version, files, version):
    write_base(tmp_path / "base", "SmolLM2")
    edit_json(tmp_path / "base/config.json", transformers_version="5.2.0")  # the base's says nothing of the adapter
    assert trained_under(places_of(tmp_path, peft_version, files)) == version


@pytest.mark.skipif(not IS_5, reason="the table describes transformers 5")
def test_the_families_whose_file_is_run_as_it_is():
    classes = transformers.models.auto.tokenization_auto.TOKENIZER_MAPPING_NAMES
    assert {name for name in FAMILIES if classes.get(name) in ("TokenizersBackend", "MistralCommonBackend")} == AS_SAVED


@pytest.mark.once
def test_each_adapter_of_one_server_gets_its_own_ids(tmp_path):
    for version, peft_version in PEFT.items():
        upload_adapter(tmp_path / str(version), tmp_path / "base", model=small(vocab_size=264))
        edit_json(tmp_path / f"{version}/adapter_config.json", peft_version=peft_version)
    write_base(tmp_path / "base", "SmolLM2")
    vocabulary = Tokenizer.from_file(str(tmp_path / "base/tokenizer.json"))
    expected = dict(zip("45", CASES["SmolLM2"][4:], strict=True))
    for own, named in ("45", "54"):
        with closing(load_service(str(tmp_path / own), {"adapters": {"named": str(tmp_path / named)}})) as service:
            for adapter_id, version in ((None, own), ("named", named)):
                [request] = service.prepare([Request(RawText(DIGITS), SamplingParams(), adapter_id=adapter_id)])
                assert " ".join(map(vocabulary.id_to_token, request.prompt_token_ids)) == expected[version]
                scored = service.prepare_scoring(request, DIGITS, None).prompt_token_ids  # as `eval` scores an answer
                assert scored == request.prompt_token_ids * 2
