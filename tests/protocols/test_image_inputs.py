"""Each way of sending an image, followed until it becomes a `Request`."""

import base64
import copy
import io
from contextlib import suppress

import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st

from handrail.core.errors import InputError
from handrail.core.prompt import Chat, Image
from handrail.core.settings import Settings
from handrail.media.files import open_image, read_image
from handrail.protocols.anthropic import MessagesRequest
from handrail.protocols.handler import HandlerRequest, VertexRequest
from handrail.protocols.hook_request import copied, to_hook_request, with_changes
from handrail.protocols.openai import ChatCompletionRequest, ResponsesRequest
from handrail.protocols.tgi import GenerateRequest

pytestmark = pytest.mark.once


def file_of(width):
    PIL.Image.new("RGB", (width, 1)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


ONE, TWO = (base64.b64encode(file_of(width)).decode() for width in (1, 2))
URL, PILLOW = f"data:image/png;base64,{ONE}", PIL.Image.new("L", (3, 1))
TEXT = {"type": "text", "text": "Hi"}


def user(*content, **more):
    return {"role": "user", "content": list(content), **more}


def requests(body, protocol=HandlerRequest, **settings):
    return protocol.parse(body, settings := Settings(**settings)).to_requests(settings)


def marked(text, images):
    """Return the text with each image's width, in angle brackets, at the image's place."""
    for image in reversed(images):
        width = open_image(read_image(image, Settings()), image.name, Settings()).width
        text = f"{text[: image.offset]}<{width}>{text[image.offset :]}"
    return text


def shown(request):
    if isinstance(prompt := request.prompt, Chat):
        return "|".join(f"{one['role']}:{marked(one['content'], one.get('images', ()))}" for one in prompt.messages)
    return marked(prompt.text, prompt.images)


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": {"url": URL, "detail": "low"}},
        {"type": "image_url", "image_url": URL},
        {"type": "input_image", "image_url": URL, "file_id": None, "detail": "auto"},
        {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": ONE}},
        {"type": "image", "source": {"type": "url", "url": URL}},
        {"type": "image", "url": URL, "text": None},
        {"type": "image", "base64": ONE},
        {"type": "image", "image": {"bytes": file_of(1), "path": "a.png"}},
    ],
)
def test_a_part_keeps_its_place(part):
    messages = [user("A", part, TEXT, part), {"role": "assistant", "content": [part]}, user(part)]
    for protocol, key in ((HandlerRequest, "inputs"), (ChatCompletionRequest, "messages"), (ResponsesRequest, "input")):
        [request] = requests({key: messages}, protocol)
        assert shown(request) == "user:A<1>Hi<1>|assistant:<1>|user:<1>"
        assert request.prompt.messages[0]["images"][1].name == f"{key}[0].content[3]"


def test_a_tools_result_may_hold_images():
    image = {"type": "image", "source": {"type": "base64", "data": ONE}}
    result = {"type": "tool_result", "tool_use_id": "a", "is_error": True, "content": [TEXT, image, TEXT, TEXT]}
    said = [{"role": "assistant", "content": content} for content in ("So", [TEXT, image])]
    [request] = requests({"messages": [*said, user(result, image, TEXT)]}, MessagesRequest)
    assert shown(request) == "assistant:So\n\nHi<1>|tool:Error: Hi<1>Hi\nHi|user:<1>Hi"
    output = {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_image", "image_url": URL}]}
    assert shown(*requests({"input": [output]}, ResponsesRequest)) == "tool:<1>"


@pytest.mark.parametrize(
    ("payload", "expected"),
    [
        ({"inputs": {"image": ONE, "text": "Hi"}}, ["<1>Hi"]),
        ({"inputs": {"images": [ONE, PILLOW], "prompt": "Hi", "text": None}}, ["<1><3>Hi"]),
        ({"inputs": {"image_url": {"url": URL}, "question": "Hi", "max_new_tokens": 3}}, ["<1>Hi"]),
        ({"inputs": {"photo": file_of(2), "text": "", "parameters": {"top_k": 1}}}, ["<2>"]),
        ({"inputs": {"image": "", "text": "Hi"}}, ["Hi"]),
        ({"inputs": {"image": ONE, "messages": [user(TEXT)]}}, ["user:<1>Hi"]),
        ({"inputs": [{"image": ONE, "text": "Hi"}, "Ho"]}, ["<1>Hi", "Ho"]),
        ({"inputs": PILLOW}, ["<3>"]),
        ({"inputs": ONE, "text": "Hi"}, ["<1>Hi"]),
        ({"inputs": [URL, file_of(2)], "parameters": {"prompt": "Hi"}}, ["<1>Hi", "<2>Hi"]),
        ({"inputs": ["Hi", "Ho"], "image": ONE}, ["<1>Hi", "<1>Ho"]),
        ({"inputs": "Hi", "parameters": {"image_base64": ONE}}, ["<1>Hi"]),
        ({"image": ONE, "prompt": "Hi"}, ["<1>Hi"]),
        ({"inputs": f"A![]({URL})B![](https://a.example/b)"}, ["A<1>B![](https://a.example/b)"]),
        ({"inputs": f"{URL} is what?"}, [f"{URL} is what?"]),
        ({"messages": [user("A"), user("B", images=[ONE])], "images": [TWO]}, ["user:A|user:<2><1>B"]),
        ({"messages": [user("A", {"type": "image"})] * 2, "images": [ONE, TWO]}, ["user:A<1>|user:A<2>"]),
    ],
)
def test_the_payloads_of_hand_written_handlers(payload, expected):
    sent = copy.deepcopy(payload)
    assert list(map(shown, requests(payload))) == expected
    assert payload == sent
    if len(expected) == 1:
        assert list(map(shown, requests({"instances": [payload]}, VertexRequest))) == expected


def test_an_image_may_be_a_field_of_the_template():
    template = {"prompt_template": "{before} {image} {question}"}
    for payload in ({"inputs": (fields := {"before": PILLOW, "image": [ONE, TWO], "question": "Hi"})}, fields):
        [request] = requests(payload, **template)
        found = request.prompt.fields
        assert (shown(request), marked(found["question"], [found["before"], *found["image"]])) == ("", "<3><1><2>Hi")
    assert shown(*requests({"inputs": {"image": ONE, "text": "Hi"}}, prompt_template="Q: {input}")) == "<1>Hi"


def test_to_a_model_that_takes_none_only_what_must_be_an_image_is_one():
    text = f"A![]({URL})B![](https://a.example/b)"
    for protocol in (GenerateRequest, HandlerRequest):
        assert shown(*requests({"inputs": text}, protocol, images=False)) == text
    [request] = requests({"inputs": text}, GenerateRequest)
    assert (request.prompt.text, [image.offset for image in request.prompt.images]) == ("AB", [1, 2])
    [request] = requests({"inputs": {"image": "nginx", "photo": ONE}}, images=False)
    assert (request.prompt.fields, shown(request)) == ({"image": "nginx"}, "<1>")


@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        ({"inputs": [user({"type": "image", "path": "a.png"})]}, r"inputs\[0\].content\[0\].path: .*never reads"),
        ({"inputs": [user({"type": "input_image", "file_id": "a"})]}, "file_id: .*nothing is stored"),
        ({"inputs": [user({"type": "image", "image": ONE, "max_pixels": 9})]}, "max_pixels: is not supported"),
        ({"inputs": [user({"type": "image"})], "images": [ONE, TWO]}, "^images: has 2 images for 1"),
        ({"inputs": {"image": ONE, "text": 3}}, "inputs.text: should be a string"),
        ({"inputs": [{"role": "user", "content": {"image_url": URL}}]}, "content: should be"),
        ({"inputs": [{"role": "user", "content": file_of(1)}]}, "content: should be"),
        ({"inputs": "Hi", "parameters": [ONE]}, "parameters: should be"),
    ],
)
def test_a_refusal_names_the_field_and_quotes_no_image(payload, cause):
    with pytest.raises(InputError, match=cause) as caught:
        requests(payload)
    assert ONE[:5] not in str(caught.value) and "PNG" not in str(caught.value)


KEYS = st.sampled_from(
    [
        "inputs",
        "messages",
        "parameters",
        "image",
        "images",
        "text",
        "type",
        "role",
        "content",
        "url",
        "path",
        "image_url",
    ]
)
LEAVES = st.sampled_from([None, 0, "", "user", "image", "image_url", ONE, PILLOW, b""])
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3))


@given(st.dictionaries(KEYS, VALUES, max_size=2), VALUES, st.sampled_from([None, "{image}{text}"]))
def test_any_payload_gives_requests_or_an_input_error(payload, value, template):
    for inputs in (value, [user(value)], [user("a", images=value)], {"image": ONE} | payload):
        with suppress(InputError):
            assert requests(payload | {"inputs": inputs}, prompt_template=template)


def hooked(request, change, **settings):
    before = to_hook_request(request, str, settings := Settings(**settings))
    change(after := copied(before))
    return with_changes(request, before, after, settings)


@pytest.mark.parametrize(
    ("text", "expected"), [("[ab]", "<1>[a<1>b]<1>"), ("XYb", "<1>XY<1>b<1>"), ("", "<1><1><1>")], ids=str
)
def test_images_keep_their_places_when_a_hook_changes_the_text(text, expected):
    for protocol in (HandlerRequest, GenerateRequest):
        [request] = requests({"inputs": f"![]({URL})a![]({URL})b![]({URL})"}, protocol)
        changed = hooked(request, lambda seen: setattr(seen, "text", text))
        assert (shown(changed), type(changed.prompt)) == (expected, type(request.prompt))


def test_a_hook_may_read_replace_add_and_remove_images():
    def widen(seen):
        seen.images = [image.resize((image.width + 4, 1)) for image in seen.images]

    def add(seen):
        seen.messages[0]["images"].append(PILLOW)
        seen.fields["image"] = file_of(2)

    [request] = requests({"inputs": [user("A", {"type": "image", "url": URL}, "B")]})
    assert shown(hooked(request, widen)) == "user:A<5>B"
    assert shown(hooked(request, add)) == "user:<2><3>A<1>B"
    assert "images" not in hooked(request, lambda seen: setattr(seen, "images", [])).prompt.messages[0]
    with pytest.raises(InputError, match=r"content\[1\]: .*max_image_bytes"):
        hooked(request, widen, max_image_bytes=9)
    [request] = requests({"image": ONE}, prompt_template="{image}")
    changed = hooked(
        request,
        lambda seen: seen.fields.update(image=seen.open_image(seen.fields["image"]).rotate(1)),
        prompt_template="{image}",
    )
    assert isinstance(image := changed.prompt.fields["image"], Image) and image.source.size == (1, 1)
