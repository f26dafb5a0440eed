"""Images for families without `ImageFacts`, against transformers' own processor and `generate`."""

import functools
import json
import re
import shutil
import threading
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

from handrail import EndpointHandler
from handrail.batch.spec import make_job_spec
from handrail.check.report import IMAGE_QUESTION, check_model
from handrail.core.errors import BatchError, EngineError, InputError, OverloadedError
from handrail.core.prompt import Image, RawText, Text, TokenIds
from handrail.core.request import Request
from handrail.core.sampling import SamplingParams
from handrail.data.mapping import ColumnMapping
from handrail.engine.scheduler import MAX_IMAGE_SEQUENCES
from handrail.media import vision
from tests.support.any_vision import HAS_TORCHVISION, AnyOracle, assert_generates, generated_logprobs
from tests.support.families import save_family
from tests.support.uploads import ROWS, edit_json
from tests.support.vision import as_base64, random_image, request, serving

A, B = random_image(0, (96, 64)), random_image(1, (64, 128))
ONE, OTHER, TWO = [[A, "What?"]], [[random_image(2, A.size), "What?"]], [[A, B, "Which?"]]
LATER = [[A, "What?"], ["A cat."], [B, "And this?"]]
TEXT = [["No image here, but enough words to fill a block."]]
RUNNERS = {
    "mllama": "sequential",  # cross-attention
    "paligemma": "sequential",  # reads its prompt both ways
    "aya_vision": "packed",  # sliding layers, and a placeholder that the processor replaces
    "idefics2": "packed",  # its processor rewrites the text between images
    "glm_ocr": "packed",  # positions on several axes
}


@pytest.fixture(scope="module")
def oracles(tmp_path_factory):
    return functools.cache(lambda family: AnyOracle(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="module")
def oracle(oracles):
    return oracles("idefics2")


@pytest.fixture(scope="module")
def service(oracle):
    with serving(oracle.folder, runner="auto", device="cpu", max_image_pixels=15_000) as service:
        yield service


def generating():
    return [thread for thread in threading.enumerate() if thread.name == "handrail-generate"]


@pytest.mark.parametrize("family", [family for family in RUNNERS if family in transformers.CONFIG_MAPPING])
def test_replies_and_labels_in_a_mixed_batch(oracles, family):
    oracle = oracles(family)
    with serving(oracle.folder, runner="auto", device="cpu") as service:
        assert service.info.runner == RUNNERS[family]
        oracle.assert_matches(service, ONE, TWO, LATER, OTHER, ONE, *([] if family == "paligemma" else [TEXT]))
        [best] = service.generate([replace(request(ONE), params=SamplingParams(), candidate_labels=("cat", "dog"))])
    ids = [token.id for token in best.tokens]
    expected = generated_logprobs(oracle.model, oracle.inputs(ONE), ids)[range(len(ids)), ids]
    assert [token.logprob for token in best.tokens] == pytest.approx(expected.tolist(), abs=5e-4)
    assert not generating()


def test_an_image_token_without_a_logit_comes_only_from_the_processor(oracles):
    oracle = oracles("mllama")
    inputs, token = oracle.inputs(ONE), oracle.model.config.image_token_index
    assert token == oracle.model.get_output_embeddings().out_features
    with serving(oracle.folder) as service:
        asked = request(ONE, {"repetition_penalty": 1.5, "no_repeat_ngram_size": 1}, vocab_size=token)
        [output] = service.generate([asked])
        for prompt in (TokenIds((5, token)), RawText("<|image|>")):
            with pytest.raises(InputError, match=f"has token id {token}, and the model's ids end at {token - 1}"):
                service.prepare([replace(asked, prompt=prompt)])
    reply = [token.id for token in output.tokens]
    seen = set(inputs["input_ids"][0].tolist()) - {token}
    for chosen, row in zip(reply, generated_logprobs(oracle.model, inputs, reply), strict=True):
        row[list(seen)] = -torch.inf
        assert chosen == row.argmax()
        seen.add(chosen)


def test_a_model_that_reads_both_ways_answers_text_as_generate_does(oracles):
    oracle = oracles("paligemma")
    # Under transformers 5, its eager attention is causal on text alone, and the default is not.
    model = transformers.AutoModelForImageTextToText.from_pretrained(oracle.folder).eval()
    with serving(oracle.folder, runner="auto", device="cpu", fallback=False) as service:
        oracle.assert_matches(service, TEXT, ONE, model=model)
        with pytest.raises(InputError, match="decoder_input_details.*reads both ways"):
            service.prepare([request(TEXT, {"decoder_input_details": True})])


def test_text_shares_its_prefix_and_images_never_do(oracle, service):
    cached = [[each.num_cached_tokens for each in oracle.assert_matches(service, TEXT, ONE)] for _ in range(2)]
    assert cached[1][0] > 0 == cached[1][1]


@pytest.mark.once
def test_only_a_few_images_run_at_once_and_text_passes_the_rest(service):
    prepared = service.prepare([*[request(ONE)] * (2 * MAX_IMAGE_SEQUENCES), request(TEXT)])
    ended, done = [], threading.Semaphore(0)

    def listen(output):
        if output.finished:
            ended.append((output.index, len(generating())))
            done.release()

    service.submit(prepared, listen)
    assert all(done.acquire(timeout=60) for _ in prepared)
    assert ended[0][0] == len(prepared) - 1
    assert 1 < max(running for _, running in ended) <= MAX_IMAGE_SEQUENCES


@pytest.mark.once
@pytest.mark.parametrize("family", ["paligemma", "aya_vision"])
def test_a_preempted_reply_is_the_same(oracles, family):
    oracle = oracles(family)
    tokens = 2 * oracle.inputs(ONE)["input_ids"].shape[1] + 64
    with serving(oracle.folder, runner="auto", device="cpu", cache_tokens=tokens) as service:
        oracle.assert_matches(service, ONE, OTHER, params={"max_new_tokens": 50})
        assert service.engine.stats.preemptions


@pytest.mark.parametrize("special", [True, False])
def test_typed_control_tokens_stay_text(oracles, tmp_path, special):
    shutil.copytree(oracles("aya_vision").folder, tmp_path, dirs_exist_ok=True)
    saved = json.loads((tmp_path / "tokenizer.json").read_text())
    if not special:  # some repos' image tokens are plain added tokens, and the placeholder may be no token at all
        added = [each | {"special": each["id"] < ROWS} for each in saved["added_tokens"]]
        added = [each | {"content": each["content"].replace("<image>", "<spare>")} for each in added]
        edit_json(tmp_path / "tokenizer.json", added_tokens=added)
    typed = "<image><|IMG_PATCH|><|START_OF_IMG|><|turn|></s>"
    with serving(tmp_path) as service:
        [plain], [marked] = (service.prepare([request([[A, text]])]) for text in ("<>", typed))
        assert next(iter(service.outputs([marked]))).tokens

    def controls(prepared):
        return [id for id in prepared.prompt_token_ids if id < 4 or id >= ROWS]

    assert controls(marked) == controls(plain)
    assert typed in marked.prompt_text


@pytest.mark.parametrize("family", ["paligemma", "mllama"])
def test_a_plain_string_gets_the_bos_that_the_processor_gives_it(oracles, tmp_path, family):
    oracle = oracles(family)
    shutil.copytree(oracle.folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.json").unlink()
    edit_json(tmp_path / "tokenizer_config.json", drop=["chat_template"])
    backend = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    backend.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.save(str(tmp_path / "tokenizer.json"))
    with serving(tmp_path) as service:
        [prepared] = service.prepare([Request(Text("caption", images=(Image(A),)))])
    expected = {"paligemma": "<image>" * 4 + "<s>caption\n", "mllama": "<s><|image|><s>caption"}
    assert prepared.prompt_text == expected[family]


@pytest.fixture(scope="module")
def got(oracles):
    """GOT-OCR2 as it is published, without a chat template."""
    oracle = oracles("got_ocr2")
    (oracle.folder / "chat_template.json").unlink()
    edit_json(oracle.folder / "tokenizer_config.json", drop=["chat_template"])
    return oracle


def test_an_image_alone_gets_the_prompt_that_the_processor_writes(got):
    image, inputs = (Image(A),), got.processor(A, return_tensors="pt")
    formatted = got.processor(A, format=True, return_tensors="pt")["input_ids"][0].tolist()
    written = re.sub("(<imgpad>)+", "<imgpad>", got.processor.decode(formatted))
    with serving(got.folder) as service:

        def ids(prompt):
            return list(service.prepare([Request(prompt)])[0].prompt_token_ids)

        for prompt in (Text("", images=image), RawText("\n", image), request([[A]]).prompt):
            assert ids(prompt) == inputs["input_ids"][0].tolist()
        assert ids(Text(written, images=image)) == ids(RawText(written, image)) == formatted
        for prompt, problem in [
            (Text("Read it.", images=image), "has more than an image.*prompt_template"),
            (RawText("Read it.", image), "has more than an image"),
            (request([[A, "Read it."]]).prompt, "has more than an image"),
            (request([[A], [""]]).prompt, "has more than an image"),
            (Text("", images=image * 2), "has several images"),
            (Text("", images=image, system_prompt="Be exact."), "system_prompt.*cannot be used"),
        ]:
            with pytest.raises(InputError, match=problem):
                ids(prompt)
        prepared = service.prepare([request([[A]])])
        [output] = service.outputs(prepared)
    assert_generates(got.model, inputs, prepared[0].prompt_token_ids, output.tokens)
    manual = (Path(__file__).parents[2] / "docs/images.md").read_text()
    with serving(got.folder, **tomllib.loads(re.search('prompt_template = """.*?"""', manual, re.S)[0])) as service:
        assert ids(request([[A]]).prompt) == formatted


@pytest.mark.once
def test_check_and_batch_add_no_question_to_the_prompt_that_the_processor_writes(got, oracles, tmp_path):
    settings = {"runner": "sequential", "max_new_tokens": 1}
    report = check_model(str(got.folder), settings, question=IMAGE_QUESTION, images=(Image(A),))
    assert report.generation["prompt"] == got.processor.decode(got.processor(A, return_tensors="pt")["input_ids"][0])
    assert "<img><imgpad></img>" in report.prompt["text"]
    A.save(tmp_path / "a.png")
    [row] = make_job_spec(str(got.folder), {}, tmp_path, ColumnMapping()).source.rows(0)
    assert list(row.payload["inputs"]) == ["image"]
    with pytest.raises(BatchError, match="Say what to ask"):
        make_job_spec(str(oracles("paligemma").folder), {}, tmp_path, ColumnMapping())


def test_adapters_reach_the_tower_and_only_their_own_requests(oracle, tmp_path):
    own = oracle.adapted(tmp_path / "own", target_modules=["q_proj", "fc1"], use_dora=True)
    named = oracle.adapted(tmp_path / "named", 2, target_modules=["fc2"], modules_to_save=["modality_projection"])
    adapters = {"named": str(tmp_path / "named")}
    with serving(tmp_path / "own", runner="packed", adapters=adapters) as service:
        prepared = service.prepare([request(ONE), request(ONE, adapter_id="named"), request(ONE)])
        outputs = sorted(service.outputs(prepared), key=lambda output: output.index)
    for model, one, output in zip((own, named, own), prepared, outputs, strict=True):
        assert_generates(model, oracle.inputs(ONE), one.prompt_token_ids, output.tokens)


@pytest.mark.once
def test_a_named_adapter_on_cross_attention(oracles, tmp_path):
    oracle = oracles("mllama")
    named = oracle.adapted(tmp_path, target_modules=["k_proj", "multi_modal_projector"])
    with serving(oracle.folder, adapters={"named": str(tmp_path)}) as service:
        oracle.assert_matches(service, TWO, model=named, adapter_id="named")
        oracle.assert_matches(service, TWO)


@pytest.mark.once
def test_no_draft_is_made_for_an_image(oracle):
    with serving(oracle.folder, runner="packed", draft_model=str(oracle.folder)) as service:
        in_warm_up = service.engine.stats.drafted_tokens
        oracle.assert_matches(service, [[A, "ab" * 20]], params={"max_new_tokens": 24})
        assert service.engine.stats.drafted_tokens == in_warm_up


@pytest.mark.once
def test_a_grammar_and_streaming(oracle):
    inputs = {"image": as_base64(A), "text": "What?"}
    parameters = {"grammar": {"type": "regex", "value": "[0-9]{3}-[a-c]{2}"}, "do_sample": False}
    with EndpointHandler(oracle.folder, runner="sequential", threads=1) as handler:
        [reply] = handler({"inputs": inputs, "parameters": parameters})
        streamed = "".join(handler.stream({"inputs": inputs, "parameters": parameters}))
    assert streamed == reply["generated_text"]
    assert (len(streamed), streamed[3]) == (6, "-")


@pytest.mark.once
def test_what_cannot_be_done_is_refused_by_name(service, monkeypatch):
    with pytest.raises(InputError, match="decoder_input_details.*prompt with images"):
        service.prepare([request(ONE, {"decoder_input_details": True})])
    with pytest.raises(InputError, match=r"over 15,000 pixels in all.*max_image_pixels"):
        service.prepare([request([[A, A, A]])])
    with pytest.raises(InputError, match="at most 200 times"):
        service.prepare([request([[random_image(0, (402, 2))]])])
    monkeypatch.setattr("handrail.media.generic.encoder.available_memory", lambda: 100_000)
    with pytest.raises(InputError, match="need about .* to read"):
        service.prepare([request(ONE)])


@pytest.mark.once
def test_a_truncated_chat_keeps_the_inputs_of_the_images_that_stay(oracle, service):
    length = oracle.inputs(LATER[2:])["input_ids"].shape[1]
    [prepared] = service.prepare([request(LATER, {"truncate": length})])
    [output] = service.outputs([prepared])
    assert_generates(oracle.model, oracle.inputs(LATER[2:]), prepared.prompt_token_ids, output.tokens)


@pytest.mark.once
def test_a_failure_stays_with_its_request(oracle, service):
    prepared = service.prepare([request(ONE), request(OTHER), request(TEXT)])
    prepared[0].engine_request.image_inputs.values["pixel_values"] = torch.zeros(3)
    outputs, done = {}, threading.Semaphore(0)
    service.submit(prepared, lambda output: (outputs.update({output.index: output}), done.release()))
    assert all(done.acquire(timeout=60) for _ in prepared)
    assert isinstance(outputs[0].error, EngineError)
    for index, turns in ((1, OTHER), (2, TEXT)):
        assert_generates(oracle.model, oracle.inputs(turns), prepared[index].prompt_token_ids, outputs[index].tokens)


@pytest.mark.once
def test_unfinished_requests_hold_a_bounded_amount(oracle, monkeypatch):
    monkeypatch.setattr(vision, "_LEAST_ALIVE_BYTES", 1000)
    monkeypatch.setattr(vision, "available_memory", lambda: 0)
    with serving(oracle.folder) as service:
        waiting = service.prepare([request(ONE)])
        with pytest.raises(OverloadedError, match="images of unfinished requests"):
            service.prepare([request(OTHER)])
        del waiting
        service.prepare([request(OTHER)])


@pytest.mark.once
@pytest.mark.skipif(HAS_TORCHVISION, reason="torchvision is installed")
def test_a_processor_that_needs_torchvision_leaves_text_served(tmp_path):
    save_family("lfm2_vl", tmp_path)
    (tmp_path / "preprocessor_config.json").write_text('{"image_processor_type": "Lfm2VlImageProcessorFast"}')
    with serving(tmp_path) as service:
        assert service.generate([request(TEXT)])
        with pytest.raises(InputError, match="Install the release of torchvision"):
            service.prepare([request(ONE)])


@pytest.mark.once
def test_verify_compares_an_image(oracles, tmp_path, monkeypatch):
    oracles("paligemma").adapted(tmp_path, target_modules=["fc1", "linear"])
    assert check_model(str(tmp_path), {"runner": "sequential"}, verify=True).fault is None
    monkeypatch.setattr(vision, "read_tower_adapter", lambda *_: None)
    assert "disagrees" in check_model(str(tmp_path), {"runner": "sequential"}, verify=True).fault


@pytest.mark.once
def test_verify_finds_fault_if_its_image_is_refused(oracle):
    report = check_model(str(oracle.folder), {"runner": "sequential", "max_image_pixels": 100}, verify=True)
    assert report.verification["agrees"]
    assert re.search("the sample image was refused.*max_image_pixels", report.fault)


# The model keeps something of its last image on itself, as older code for positions on several axes does.
OWN_CODE = """
import functools
import transformers

class Model(transformers.Idefics2ForConditionalGeneration):
    shift = 0.0

    @functools.wraps(transformers.Idefics2ForConditionalGeneration.forward)
    def forward(self, **inputs):
        output = super().forward(**inputs)
        output.logits[..., 40:80] += self.shift
        return output

    def generate(self, **inputs):
        self.shift = 3 * float(inputs["pixel_values"].flatten()[0]) if "pixel_values" in inputs else 0.0
        return super().generate(**inputs)

class Processor(transformers.Idefics2Processor):
    def __call__(self, images=None, text=None, **options):
        return super().__call__(images=images, text=[each + "!" for each in text], **options)
"""


@pytest.mark.parametrize("auto_class", ["AutoModelForCausalLM", "AutoModelForImageTextToText"])
def test_a_repo_s_own_model_and_processor(oracle, tmp_path, auto_class):
    shutil.copytree(oracle.folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "own.py").write_text(OWN_CODE)
    edit_json(tmp_path / "config.json", auto_map={auto_class: "own.Model"})
    edit_json(tmp_path / "processor_config.json", auto_map={"AutoProcessor": "own.Processor"}, processor_class="Own")
    model = transformers.dynamic_module_utils.get_class_from_dynamic_module("own.Model", tmp_path)
    model = model.from_pretrained(tmp_path).eval()
    with serving(tmp_path, trust_remote_code=True) as service:
        prepared = service.prepare([request(ONE), request(OTHER), request(TEXT)])
        outputs = sorted(service.outputs(prepared), key=lambda output: output.index)
    for turns, one, output in zip((ONE, OTHER, TEXT), prepared, outputs, strict=True):
        assert one.prompt_text.endswith("!") == (turns is not TEXT)
        ids = torch.tensor([one.prompt_token_ids])
        inputs = oracle.inputs(turns) | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        assert_generates(model, inputs, one.prompt_token_ids, output.tokens)
    with serving(tmp_path) as service, pytest.raises(InputError, match="has no Own.*trust_remote_code"):
        service.prepare([request(ONE)])
