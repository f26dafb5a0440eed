"""Where a prompt's images go, whatever its template, and what truncation does with them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from handrail.core.errors import InputError, PromptTooLongError
from handrail.core.prompt import Chat, Image, Message, RawText, Text
from handrail.core.settings import Settings
from handrail.prompts.images import ImageFormat, LoadedImage
from handrail.prompts.prompter import Prompter
from tests.support.tokenizers import CONTROLS, build

pytestmark = pytest.mark.once

PARTS = (
    "{% for m in messages %}<|open|>{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text if p.type == 'text' else '(<img>)' }}{% endfor %}{% endif %}"
    "<|close|>{% endfor %}"
)
STRINGS = "{% for m in messages %}<|open|>{{ m.role + ':' + m.content }}<|close|>{% endfor %}"
A, B = Image("A", "a"), Image("B", "b")


class Reader:
    """An image's source is its own name in the prompt."""

    def __init__(self, tokenizer, templates):
        self.token = tokenizer.convert_tokens_to_ids("<img>")
        self.format = ImageFormat("<img>", "(", ")", {"<img>": self.token}, templates)

    def read(self, image):
        return LoadedImage(image.name, image.source, f"{image.source}<img><img>", None)

    def process(self, text, images, encode, field):
        return None


def encoder(template=PARTS, own=(), around="$A", **settings):
    tokenizer = build("bytes", template, special=CONTROLS, plain=["<img>"], around=around)
    reader = Reader(tokenizer, own)
    prompter = Prompter(tokenizer, Settings(**settings), reader)

    def encode(prompt, limit=500, truncate=False):
        encoded = prompter.encode(prompt, limit, truncate, "inputs")
        assert encoded.ids.count(reader.token) == 2 * len(encoded.images)
        return encoded.text.replace("<img><img>", "#")

    return encode


def user(text, *images):
    return Message(role="user", content=text, images=list(images))


@pytest.mark.parametrize("template", [PARTS, STRINGS])
def test_images_keep_their_places_in_any_turn(template):
    answer = Message(role="assistant", content="so", images=[B])
    chat = Chat((user("left right", Image("A", offset=5), Image("B", offset=10)), answer, user("", A)))
    assert encoder(template)(chat) == (
        "<|open|>user:left (A#)right(B#)<|close|><|open|>assistant:(B#)so<|close|><|open|>user:(A#)<|close|>"
    )


def test_the_processors_template_is_for_images_alone():
    encode = encoder(STRINGS, own=(PARTS.replace(":", "=", 1),), around="<s> $A")
    assert encode(Text("hi", images=(A,))) == "<s><|open|>user=(A#)hi<|close|>"  # a processor adds the BOS
    assert encode(Text("hi")) == "<|open|>user:hi<|close|>"


@pytest.mark.parametrize("objection", ["{{ raise_exception('No.') }}", "{% set messages = messages[1:] %}"])
def test_a_system_message_moves_only_where_the_template_takes_none_beside_an_image(objection):
    condition = "messages[0].role == 'system' and messages | map(attribute='content') | reject('string') | list"
    encode = encoder(f"{{% if {condition} %}}{objection}{{% endif %}}{PARTS}", system_prompt="S")
    assert encode(Text("hi", images=(A,))) == "<|open|>user:S\n\n(A#)hi<|close|>"
    assert encode(Text("hi")) == "<|open|>system:S<|close|><|open|>user:hi<|close|>"
    assert encoder(system_prompt="S")(Text("hi", images=(A,))).startswith("<|open|>system:S<|close|>")


@pytest.mark.parametrize(("images", "warned"), [(True, "sees {topic} as"), (False, "sees {image}, {topic} as")])
def test_a_place_for_images_is_no_cause_for_a_warning(images, warned):
    tokenizer = build("bytes", PARTS, special=CONTROLS)
    [warning] = Prompter(tokenizer, Settings(prompt_template="{image} {topic} {input}", images=images)).warnings
    assert warned in warning
    assert bool(Prompter(tokenizer, Settings(prompt_template="{image} {input}", images=images)).warnings) != images


@pytest.mark.parametrize(
    ("template", "prompt", "expected"),
    [
        ("Q: {text} {photo} A:", Text("", {"text": "hi", "photo": A}), "Q: hi (A#) A:"),
        ("{photo}|{text}", Text("", {"text": "", "photo": [A, B]}), "(A#)(B#)|"),
        ("Q: {text} {image}", Text("hi", images=(A,)), "Q: hi (A#)"),
        ("Q: {text} {image}", Chat((user("hi", A),)), "Q: hi (A#)"),
        ("{x} {y} {image}", Chat((user('{"x": 1, "y": 2, "image": 3}', A),)), "1 2 (A#)"),
        ("{x} {y}", Text("", {"x": "1", "y": "2"}, images=(A,)), "(A#)1 2"),
        ("Q: {input} A:", Text("hi", images=(A,)), "Q: (A#)hi A:"),
        ("<img>\n{input} A:", Text("hi", images=(A,)), "A#\nhi A:"),
    ],
)
def test_images_in_a_prompt_template(template, prompt, expected):
    assert encoder(prompt_template=template)(prompt) == expected


@pytest.mark.parametrize("place", ["{image}", "<img>"])
@pytest.mark.parametrize(
    ("prompt", "lacking"),
    [
        (Text("", {"question": "hi"}), "image"),
        (Text("", images=(A,)), "question"),
        (Chat((user("", A),)), "question"),
        (Chat((user("old", A), Message(role="assistant", content="x"), user("", B))), "question"),
    ],
)
def test_a_prompt_template_needs_its_image_and_its_question(place, prompt, lacking):
    with pytest.raises(InputError, match=f"has no {lacking}, which prompt_template needs"):
        encoder(prompt_template=f"USER: {place}\n{{question}} ASSISTANT:", wrap_chats=True)(prompt)


def test_a_placeholder_refuses_plain_text_but_no_formatted_string():
    encode = encoder(prompt_template="<img>{input}", system_prompt="Be brief.", wrap_chats=True)
    for prompt in (Text("hi"), Chat((Message(role="user", content="hi"),))):
        with pytest.raises(InputError, match='has no image, which .* Send {"image": "...", "input": "..."}'):
            encode(prompt)
    assert encode(Text("<|open|>hi")) == "<|open|>hi"


def test_a_formatted_string_has_its_own_placeholders():
    encode = encoder()
    assert encode(Text("<|open|>user:<img> and <img>", images=(A, B))) == "<|open|>user:A# and B#"
    assert encode(RawText("see it", (Image("A", offset=4),))) == "see (A#)it"
    with pytest.raises(InputError, match=r"has <img> 1 time\(s\), for 2 image"):
        encode(RawText("<img>", (A, B)))


def test_an_image_is_never_dropped_in_silence():
    with pytest.raises(InputError, match="a: is an image, and no field of prompt_template"):
        encoder(prompt_template="{text}")(Text("", {"text": "hi", "photo": A}))
    with pytest.raises(InputError, match="a: is an image that the template leaves out"):
        encoder("<|open|>{{ '' + messages[-1].content }}")(
            Chat((user("x", A), Message(role="assistant", content="y"), Message(role="user", content="z")))
        )
    with pytest.raises(InputError, match=r"has <img> 0 time\(s\), for 1 image"):
        encoder(PARTS.replace("'(<img>)'", "('(<img>)' if m.role == 'user' else '')"))(
            Chat((Message(role="system", content="x", images=[A]), Message(role="user", content="z")))
        )


def test_other_keys_beside_an_image_are_named():
    with pytest.raises(InputError, match=r"has the keys \['text', 'id'\] beside its image"):
        encoder()(Text("", {"text": "hi", "id": 7}, images=(A,)))


def test_too_many_images():
    with pytest.raises(InputError, match=r"has 3 images, and the limit \(max_images\) is 2"):
        encoder(max_images=2)(Text("", {"photo": A}, images=(A, B)))


def test_truncation_drops_turns_and_text_but_no_part_of_an_image():
    encode = encoder()
    chat = Chat(
        (user("old", A), Message(role="assistant", content="x"), user("q" * 30 + "z" * 9, Image("B", offset=30)))
    )
    assert encode(chat, 52, True).startswith("<|open|>user:" + "q" * 30)
    assert encode(chat, 14, True) == "<|open|>user:(B#)zzzzz<|close|>"
    with pytest.raises(PromptTooLongError, match="even when truncated"):
        encode(chat, 8, True)


@given(st.data())
def test_typed_placeholders_stay_text_wherever_images_and_cuts_fall(encoders, data):
    text = "".join(data.draw(st.lists(st.sampled_from(["<img>", "<im", "g>", "<|clo", "se|>", "word ", "7"]))))
    offsets = sorted(data.draw(st.lists(st.integers(0, len(text)), min_size=1, max_size=3)))
    prompt = Text(f"x{text}", images=tuple(Image("A", offset=offset + 1) for offset in offsets))
    for encode in encoders:
        assert encode(prompt, data.draw(st.integers(30, 80)), True).count("(A#)") == len(offsets)


@pytest.fixture(scope="module")
def encoders():
    return encoder(), encoder(STRINGS), encoder(prompt_template="Q: {input}")
