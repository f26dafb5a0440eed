"""A decoder with a classification or reward head gives transformers' scores, through every interface."""

import json
from contextlib import closing

import huggingface_hub
import peft
import pytest
import torch
import transformers
from tokenizers import Tokenizer, processors
from typer.testing import CliRunner

from handrail import EndpointHandler, evaluate
from handrail.check.report import check_model
from handrail.checkpoint.versions import IS_5
from handrail.cli.app import app
from handrail.core.errors import InputError
from handrail.service.assembly import load_service
from tests.support.batch import read_csv, read_jsonl, write_jsonl
from tests.support.server import serving
from tests.support.uploads import edit_json, edit_tensors, gemma3, opened, refusal, small, upload, write_tokenizer

NAMES = ("billing", "sales", "other")
TEXTS = ["I was charged twice", "a", "Please send a price list. " * 14, "Padded</s></s>", "</s></s>", "In</s>side"]
CHAT = [{"role": "user", "content": "Two and two?"}, {"role": "assistant", "content": "Four."}]
RAW = {"function_to_apply": "none"}
GPT2_RUNNER = "packed" if IS_5 else "sequential"  # in transformers 4.51, GPT-2 makes its own attention mask
Auto = transformers.AutoModelForSequenceClassification


def classifier(family="llama", names=NAMES, **options):
    language_model = small(family, **options)
    config = language_model.config
    config.update({"id2label": dict(enumerate(names)), "label2id": {name: at for at, name in enumerate(names)}})
    if type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        pytest.skip("this transformers has no such classifier")
    model = Auto.from_config(config, attn_implementation="eager").eval()
    model.base_model.load_state_dict(language_model.base_model.state_dict())
    return model


def upload_head_adapter(folder, base, num_labels=1, **lora):
    """Save a random SEQ_CLS LoRA for the model in the folder `base`, and return the peft model."""
    model = Auto.from_pretrained(base, num_labels=num_labels, attn_implementation="eager", ignore_mismatched_sizes=True)
    config = peft.LoraConfig(**{"r": 4, "task_type": "SEQ_CLS", "target_modules": "all-linear"} | lora)
    model = peft.get_peft_model(model, config).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model


def tokenizer_of(folder):
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder)


@torch.no_grad()
def assert_scores(reply, model, ids, names=NAMES):
    logits = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0].tolist()
    assert {each["label"]: each["score"] for each in reply} == pytest.approx(
        dict(zip(names, logits, strict=True)), abs=5e-4
    )
    assert reply == sorted(reply, key=lambda each: -each["score"])


def assert_classifies(folder, model, runner, tokenizer, names=NAMES):
    with EndpointHandler(folder, runner=runner) as handler:
        assert handler._service.info.plan["runner"] == runner
        for _ in ("cold", "cached"):
            for text, reply in zip(TEXTS, handler({"inputs": TEXTS, "parameters": RAW}), strict=True):
                assert_scores(reply, model, tokenizer.encode(text), names)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Save a classifier whose tokenizer puts special tokens before, between and after texts."""
    folder = tmp_path_factory.mktemp("classifier")
    model = upload(classifier(pad_token_id=0), folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A <|turn|> $B </s>", [("<s>", 1), ("</s>", 2), ("<|turn|>", 3)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder, model, tokenizer_of(folder)


@pytest.fixture(scope="module")
def handler(saved):
    with EndpointHandler(saved[0]) as handler:
        yield handler


@pytest.mark.parametrize(
    ("family", "runner", "options"),
    [
        ("llama", "fused", {"tie_word_embeddings": True}),
        ("llama", "sequential", {}),
        ("qwen3", "packed", {"head_dim": 8, "pad_token_id": None}),
        ("gemma2", "fused", {"head_dim": 8, "sliding_window": 8, "final_logit_softcapping": 0.5}),
        ("gemma2", "packed", {"head_dim": 8, "sliding_window": 8, "final_logit_softcapping": 0.5}),
        ("gpt2", GPT2_RUNNER, {"tie_word_embeddings": True}),
        ("mixtral", "packed", {"num_local_experts": 2}),
        ("bloom", "sequential", {}),
    ],
)
def test_a_whole_model(tmp_path, family, runner, options):
    model = upload(classifier(family, **options), tmp_path)
    assert_classifies(tmp_path, model, runner, tokenizer_of(tmp_path))


@pytest.mark.parametrize(
    ("family", "runner", "lora"),
    [
        ("qwen2", "fused", {}),
        ("qwen2", "packed", {"target_modules": ["q_proj", "score"] if IS_5 else ["q_proj"]}),  # peft 0.15 refuses score
        ("llama", "fused", {"task_type": None, "target_modules": ["v_proj"], "modules_to_save": ["score", "norm"]}),
        ("gpt2", GPT2_RUNNER, {"fan_in_fan_out": True}),
        ("phi", "packed", {}),
    ],
)
def test_a_reward_adapter_on_a_language_model(tmp_path, family, runner, lora):
    upload(small(family, tie_word_embeddings=family in ("qwen2", "gpt2")), base := tmp_path / "base")
    model = upload_head_adapter(tmp_path / "adapter", base, **lora)
    assert_classifies(tmp_path / "adapter", model, runner, tokenizer_of(base), ["LABEL_0"])


@pytest.mark.parametrize("runner", ["fused", "packed"])
def test_an_adapter_on_a_multimodal_model(tmp_path, runner):
    if not hasattr(transformers, "Gemma3ForSequenceClassification"):
        pytest.skip("this transformers has no such classifier")
    upload(gemma3(), base := tmp_path / "base")
    model = upload_head_adapter(tmp_path / "adapter", base, target_modules=["gate_proj"])
    assert_classifies(tmp_path / "adapter", model, runner, tokenizer_of(base), ["LABEL_0"])


def test_an_adapter_replaces_its_bases_head_and_names_its_own_labels(tmp_path):
    upload(classifier(), base := tmp_path / "base")
    model = upload_head_adapter(folder := tmp_path / "adapter", base, num_labels=2)
    assert opened(folder).classifier.labels == ("LABEL_0", "LABEL_1")
    model.config.update({"id2label": {0: "no", 1: "yes"}, "label2id": {"no": 0, "yes": 1}, "pad_token_id": 0})
    model.config.save_pretrained(folder)
    assert_classifies(folder, model, "fused", tokenizer_of(base), ["no", "yes"])


def test_an_adapter_pads_as_its_tokenizer_does_if_its_base_does_not(tmp_path):
    upload(small(pad_token_id=None), base := tmp_path / "base")
    upload_head_adapter(folder := tmp_path / "adapter", base)
    assert opened(folder).classifier.pad_token_id is None
    write_tokenizer(folder, pad_token="</s>")
    assert opened(folder).classifier.pad_token_id == 2


@pytest.mark.parametrize(
    ("names", "problem_type"),
    [(NAMES, None), (NAMES, "multi_label_classification"), (NAMES, "regression"), (["good"], None)],
)
def test_scores_are_the_pipelines(tmp_path, names, problem_type):
    model = upload(classifier(names=names, problem_type=problem_type), tmp_path)
    pipeline = transformers.pipeline("text-classification", model=model, tokenizer=tokenizer_of(tmp_path), device="cpu")
    with EndpointHandler(tmp_path) as handler:
        for parameters in ({}, {"top_k": 2}, {"top_k": 9, "function_to_apply": "SIGMOID"}, RAW):
            [expected] = pipeline(["Hello"], **{"top_k": None} | parameters, return_token_type_ids=False)
            [reply] = handler({"inputs": "Hello", "parameters": parameters})
            assert reply == [each | {"score": pytest.approx(each["score"], abs=1e-4)} for each in expected]


def test_strings_pairs_and_chats_are_tokenised_as_in_training(saved, handler):
    _, model, tokenizer = saved
    formatted = tokenizer.apply_chat_template(CHAT, tokenize=False)
    cases = [
        ("Hello", tokenizer.encode("Hello")),
        ("<s>Hello", tokenizer.encode("Hello")),
        ({"text": "Hello"}, tokenizer.encode("Hello")),
        ({"text": "Rain?", "text_pair": "Yes"}, tokenizer.encode("Rain?", "Yes")),
        (["Rain?", "No"], tokenizer.encode("Rain?", "No")),
        (CHAT, tokenizer.encode(formatted, add_special_tokens=False)),
    ]
    replies = handler({"inputs": [given for given, _ in cases], "parameters": RAW})
    for reply, (_, ids) in zip(replies, cases, strict=True):
        assert_scores(reply, model, ids)
    assert handler({"messages": CHAT, **RAW}) == handler({"inputs": CHAT, **RAW}) == replies[-1:]


@pytest.mark.parametrize("texts", [["abcdefghijklmnop"], ["abcdefghijklmnop", "xy"], ["abcdefghi", "rstuvwxyz"], ["a"]])
def test_truncation_is_the_tokenizers(saved, handler, texts):
    _, model, tokenizer = saved
    options = {"truncation": True, "max_length": 12}
    [reply] = handler({"inputs": dict(zip(("text", "text_pair"), texts, strict=False)), "parameters": RAW | options})
    assert_scores(reply, model, tokenizer.encode(*texts, **options))


def test_a_text_may_fill_the_context_and_no_more(saved, handler):
    _, model, tokenizer = saved
    [reply] = handler({"inputs": "x" * 400_000, "parameters": RAW | {"truncation": True}})
    assert_scores(reply, model, tokenizer.encode("x" * 510))
    for length in (511, 400_000):
        with pytest.raises(InputError, match="too long"):
            handler({"inputs": "x" * length})


def test_a_template_is_used_when_asked_for(saved, handler):
    folder, *_ = saved
    with EndpointHandler(folder, prompt_template="Subject: {subject}") as templated:
        assert templated({"inputs": {"subject": "Hi"}}) == handler({"inputs": "Subject: Hi"})
    with EndpointHandler(folder, prompt_format="chat") as chatty:
        assert chatty({"inputs": CHAT[0]["content"]}) == handler({"inputs": CHAT[:1]})
        assert chatty({"inputs": [[turn["content"] for turn in CHAT]]}) == handler({"inputs": CHAT})


@pytest.mark.once
def test_inputs_share_steps_and_get_the_same_bits_as_alone(handler):
    texts, stats = [f"{number} tickets" for number in range(12)], handler._service.engine.stats
    before = stats.steps
    together = handler({"inputs": texts})
    assert stats.steps - before < len(texts) / 2
    assert together == [handler({"inputs": text})[0] for text in texts]


@pytest.mark.once
@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        ({"max_new_tokens": 5}, "max_new_tokens: .* classifier"),
        ({"stream": True}, "stream: .* classifier"),
        ({"function_to_apply": "relu"}, "function_to_apply: .*softmax"),
        ({"top_k": 0}, "top_k"),
        ({"inputs": {"text": "a", "body": "b"}}, "text_pair"),
        ({"inputs": ["a", {"text": "a", "text_pair": 3}]}, r"inputs\[1\]"),
        ({"inputs": " "}, "empty"),
    ],
)
def test_bad_input(handler, payload, cause):
    with pytest.raises(InputError, match=cause):
        handler({"inputs": "Hello"} | payload)


@pytest.mark.once
def test_hooks_and_reply_format_give_it_another_shape(saved, handler):
    class Own(EndpointHandler):
        def preprocess(self, request):
            request.text = request.text.lower()

        def postprocess(self, request, text):
            return {"team": text, "confidence": request.labels[0]["score"]}

    [[best, *_]] = handler({"inputs": "hello"})
    with Own(saved[0], reply_format="json") as own:
        assert own({"inputs": "HELLO"}) == {"team": best["label"], "confidence": best["score"]}


def test_a_hooks_text_is_returned_beside_the_labels_that_it_lets_through(saved, handler):
    class Own(EndpointHandler):
        unfiltered = ("labels",)

        def postprocess(self, request, text):
            return f"Team {text}"

    [labels] = handler({"inputs": "hello"})
    with Own(saved[0]) as own:
        [reply] = own({"inputs": "hello"})
    assert (reply["generated_text"], reply["labels"]) == (f"Team {labels[0]['label']}", labels)


def test_over_http(saved, handler):
    [expected] = handler({"inputs": "Hello", "parameters": RAW | {"top_k": 2}})
    with closing(load_service(str(saved[0]), {})) as service, serving(service) as live:
        found = huggingface_hub.InferenceClient(live.url).text_classification("Hello", top_k=2, **RAW)
        assert [{"label": each.label, "score": each.score} for each in found] == expected
        vertex = live.post("/invocations", instances=["Hello"], parameters=RAW | {"top_k": 2})
        assert vertex.json() == {"predictions": [expected]}
        assert live.http.get("/info").json()["model_pipeline_tag"] == "text-classification"
        for path, body in {
            "/generate": {"inputs": "Hi"},
            "/generate_stream": {"inputs": "Hi"},
            "/v1/completions": {"prompt": "Hi"},
            "/v1/chat/completions": {"messages": CHAT[:1], "stream": True},
            "/v1/responses": {"input": "Hi"},
            "/v1/messages": {"messages": CHAT[:1], "max_tokens": 5},
        }.items():
            reply = live.post(path, **body)
            assert reply.status_code in (400, 422)
            assert "is a classifier" in reply.text


@pytest.mark.once
def test_the_commands(saved, handler, tmp_path):
    def run(*arguments):
        return CliRunner().invoke(app, list(map(str, arguments)))

    for command in (["generate", saved[0], "Hi"], ["chat", saved[0]]):
        assert "is a classifier" in str(run(*command).exception)
    write_jsonl(source := tmp_path / "in.jsonl", [{"inputs": "Hello"}, {"messages": CHAT, **RAW}])
    expected = handler({"inputs": "Hello"}) + handler({"messages": CHAT, **RAW})
    for name in ("out.jsonl", "out.csv"):
        assert run("batch", saved[0], source, tmp_path / name).exit_code == 0
    assert [row["labels"] for row in read_jsonl(tmp_path / "out.jsonl")] == expected
    rows = read_csv(tmp_path / "out.csv")
    assert [json.loads(row["labels"]) for row in rows] == expected
    assert rows[0]["generated_text"] == expected[0][0]["label"]
    upload(classifier(), folder := tmp_path / "model")
    assert run("bundle", folder).exit_code == 0
    assert (folder / "handler.py").exists()


def test_check_verifies_a_model_and_an_adapter(saved, tmp_path, monkeypatch):
    upload(small(), base := tmp_path / "base")
    upload_head_adapter(adapter := tmp_path / "adapter", base)
    for folder, settings in ((saved[0], {}), (adapter, {}), (adapter, {"runner": "packed", "dtype": "bfloat16"})):
        report = check_model(str(folder), settings, verify=True)
        assert report.fault is None
        assert not report.verification["reference_faults"]
    monkeypatch.setattr("handrail.core.classifier.Classifier.unpadded", lambda _, ids: ids[:-1])
    assert "disagrees" in check_model(str(saved[0]), {}, verify=True).fault


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"id2label": {"0": "a", "1": "b"}}, "id2label should name the head's 3 labels"),
        ({"architectures": ["LlamaForTokenClassification"], "tie_word_embeddings": True}, "a head of its own"),
        ({"auto_map": {"AutoModelForSequenceClassification": "own.Model"}}, "a head of its own"),
    ],
)
def test_a_head_that_cannot_be_served(tmp_path, changes, cause):
    upload(classifier(), tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    assert cause in refusal(tmp_path)


def test_more_than_the_one_layer_or_none_at_all(tmp_path):
    upload(classifier(), folder := tmp_path / "model")
    assert "draft_model" in refusal(folder, draft_model="self")
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors | {"score.bias": torch.ones(3)})
    assert "a head of its own" in refusal(folder)
    upload(small(), base := tmp_path / "base")
    upload_head_adapter(tmp_path / "adapter", base, task_type=None, target_modules=["q_proj"])
    assert "without its head" in refusal(tmp_path / "adapter")


def test_map_and_evaluate_give_the_heads_labels(tmp_path):
    upload(classifier(), tmp_path)
    with EndpointHandler(tmp_path) as handler:
        results = handler.map([*TEXTS[:3], CHAT])
        assert [each.text for each in results] == [each.reply["labels"][0]["label"] for each in results]
        rows = [{"text": text, "label": NAMES.index(each.text)} for text, each in zip(TEXTS, results[:3], strict=False)]
        assert evaluate(handler, rows, column="text", expected="label").accuracy == 1
