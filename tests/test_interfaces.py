"""Images and adapters through every interface, on a tiny vision-language model with one named adapter."""

import json
import logging
import sys
from types import SimpleNamespace

import anthropic
import huggingface_hub
import openai
import pytest
from typer.testing import CliRunner

from handrail import EndpointHandler, InputError
from handrail.cli.app import app
from tests.support.server import serving
from tests.support.vision import as_base64, random_image

pytestmark = pytest.mark.once
RED = as_base64(random_image(1))
URL = f"data:image/png;base64,{RED}"
QUESTION = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": URL}}, "Hi"]}]


@pytest.fixture(scope="module")
def answers(seeing):
    """Return the base's and the adapter's answers, checked against transformers and peft. No two are the same."""

    def answer(images, adapter_id=None):
        model = seeing.adapted if adapter_id else None
        turns = [[*map(random_image, images), "Hi"]]
        options = {"params": {"ignore_eos": False, "max_new_tokens": 12}, "adapter_id": adapter_id}
        [output] = seeing.oracle.assert_matches(seeing.service, turns, model=model, **options)
        return output.text

    found = SimpleNamespace(base=answer([1]), acme=answer([1], "acme"), both=answer([1, 2], "acme"), none=answer([]))
    assert len(set(vars(found).values())) == 4
    return found


@pytest.fixture(scope="module")
def live(seeing):
    with serving(seeing.service) as live:
        yield live


@pytest.fixture
def files(tmp_path):
    for seed in (1, 2):
        random_image(seed).save(tmp_path / f"{seed}.png")
    return tmp_path / "1.png", tmp_path / "2.png"


def test_each_sdk_sends_an_image_to_the_adapter_that_it_names(live, seeing, answers):
    sdk, claude = live.sdk(), anthropic.Anthropic(base_url=live.url, api_key="none", max_retries=0)
    cards = {card.id: card for card in sdk.models.list()}
    blocks = [{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": RED}}]
    blocks = [{"role": "user", "content": [*blocks, {"type": "text", "text": "Hi"}]}]
    items = [{"role": "user", "content": [{"type": "input_image", "image_url": URL}, "Hi"]}]
    for name, expected in (("acme", answers.acme), (seeing.service.info.name, answers.base)):
        chat = sdk.chat.completions.create(model=name, messages=QUESTION)
        chunks = list(
            sdk.chat.completions.create(model="", messages=QUESTION, stream=True, extra_body={"adapter_id": name})
        )
        assert (
            chat.choices[0].message.content == "".join(one.choices[0].delta.content or "" for one in chunks) == expected
        )
        assert {(one.model, one.system_fingerprint[-12:]) for one in (chat, *chunks)} == {
            (name, cards[name].digest[:12])
        }
        with sdk.responses.stream(model=name, input=items) as stream:
            assert next(iter(stream)).response.model == name
        response = sdk.responses.create(model=name, input=items)
        assert (response.model, response.output_text) == (name, expected)
        with claude.messages.stream(model=name, messages=blocks, max_tokens=12) as stream:
            for message in (
                stream.get_final_message(),
                claude.messages.create(model=name, messages=blocks, max_tokens=12),
            ):
                assert (message.model, message.content[0].text) == (name, expected)
        assert claude.messages.count_tokens(model=name, messages=blocks).input_tokens == chat.usage.prompt_tokens
    with pytest.raises(openai.NotFoundError) as refused:
        sdk.chat.completions.create(model="acne", messages=QUESTION)
    assert refused.value.code == "model_not_found"
    with pytest.raises(anthropic.NotFoundError, match="Did you mean acme") as refused:
        claude.messages.create(model="acne", messages=blocks, max_tokens=12)
    assert refused.value.body["error"]["type"] == "not_found_error"


def test_hugging_faces_clients(live, seeing, files, answers):
    client = huggingface_hub.InferenceClient(live.url)
    assert client.text_generation(f"![]({URL})Hi", adapter_id="acme") == answers.acme
    raw = f"<|turn|>user\n![]({URL})Hi</s><|turn|>assistant\n"
    reply = live.post("/generate", inputs=raw, parameters={"adapter_id": "acme"}).json()
    assert reply["generated_text"].strip() == answers.acme
    assert live.post("/generate", inputs="Hi", parameters={"adapter_id": "acne"}).status_code == 422
    assert (
        live.post("/", inputs={"image": RED, "text": "Hi"}, adapter_id="").json()[0]["generated_text"] == answers.base
    )
    assert live.http.post("/?prompt=Hi", content=files[0].read_bytes()).json()[0]["generated_text"] == answers.base
    assert (
        client.image_to_text(files[0]).generated_text
        == seeing.handler({"inputs": random_image(1)})[0]["generated_text"]
    )


def test_a_phone_photo_fits_the_body_unless_the_limit_is_set_and_is_never_logged(live, seeing, caplog):
    caplog.set_level(logging.DEBUG, "handrail")
    photo = as_base64(random_image(0, (1200, 1000)))
    assert len(photo) > 4_000_000 and live.post("/", inputs=photo).status_code == 200
    cut = live.post("/", inputs=photo[:9999])
    assert "cut short" in cut.text and photo[:9] not in cut.text + caplog.text
    for settings in ({"max_body_bytes": 4_000_000}, {"images": False}):
        with serving(seeing.service, **settings) as strict, strict.send("/", {}, length=len(photo)) as connection:
            assert connection.recv(12).endswith(b"413")


def test_a_hook_sees_and_changes_the_image_and_the_adapter(seeing, answers):
    class Own(EndpointHandler):
        def preprocess(self, request):
            if request.parameters.pop("adapter_id", None) is None:
                request.parameters["adapter_id"] = "acme"
                request.images = [*request.images, random_image(2)]

    with Own(seeing.oracle.folder, **seeing.settings) as handler, serving(handler._service) as live:
        for name, expected in (("acme", answers.base), (seeing.service.info.name, answers.both)):
            reply = live.sdk().chat.completions.create(model=name, messages=QUESTION)
            assert reply.choices[0].message.content == expected and reply.model != name


def test_a_text_model_refuses_an_image_and_reads_markdown_as_text(seeing):
    with EndpointHandler(seeing.oracle.folder, images=False, max_new_tokens=1) as handler:
        assert handler({"inputs": f"![]({URL[:99]})"})[0]["input_length"] > 99
        for inputs in (QUESTION, {"image": RED, "text": "Hi"}, random_image(1)):
            with pytest.raises(InputError, match="images"):
                handler({"inputs": inputs})


def test_the_commands(seeing, answers, files, tmp_path, monkeypatch):
    def run(command, *arguments, typed=None):
        flags = [
            part
            for name, value in seeing.settings.items()
            for part in (f"--{name.replace('_', '-')}", json.dumps(value))
        ]
        arguments = [command, seeing.oracle.folder, *flags, "--adapter-id", "acme", *arguments]
        return CliRunner().invoke(app, list(map(str, arguments)), input=typed)

    both = ["--image", files[0], "--image", files[1]]
    assert run("generate", "Hi", *both).stdout == f"{answers.both}\n"
    chat = run("chat", *both[:2], typed=f"/image nowhere.png\n/image '{files[1]}'\nHi\n/clear\n/image {files[0]}\nHi\n")
    assert chat.stdout == f"{answers.both}\n{answers.acme}\n" and "nowhere.png: cannot be read" in chat.stderr
    report = run("check", "--prompt", "Hi", *both).stdout
    assert "acme: LORA" in report and "adapter acme; fused" in report and answers.both in report
    assert "Images      taken" in report and f"{seeing.oracle.model.num_parameters():,} parameters" in report
    for template, shown in (("{image}{input}", "What is in the image?"), ("{a}{images}{b}", "(b)"), ("{image}!", "!")):
        report = run("check", *both[:2], "--prompt-template", template).stdout
        assert f"<image> (16 times) {shown}" in report
    assert f"{__file__}: is not an image" in str(run("generate", "Hi", "--image", __file__).exception)
    broken = run("check", "--adapters", json.dumps({"acme": str(seeing.oracle.folder)}))
    assert broken.exit_code == 1 and "adapter acme cannot be served" in broken.stdout

    monkeypatch.setattr("sys.path", list(sys.path))
    (file := tmp_path / "own.py").write_text(
        "import handrail\nclass EndpointHandler(handrail.EndpointHandler):\n"
        "    def __call__(self, payload):\n        return super().__call__(payload)\n"
    )
    assert (
        run("chat", *both, "--handler", file, typed="Hi\nMore\n").stdout
        == run("chat", *both, typed="Hi\nMore\n").stdout
    )
