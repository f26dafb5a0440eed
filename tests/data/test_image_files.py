"""Images in `batch` and `eval`."""

import json
import os
import shutil

import pytest
import torch
from typer.testing import CliRunner

from handrail.batch.spec import make_job_spec
from handrail.cli.app import app
from handrail.core.errors import BatchError, InputError
from handrail.core.prompt import Image
from handrail.core.settings import Settings
from handrail.data.images import ImageFiles
from handrail.data.mapping import ColumnMapping
from tests.support.batch import read_csv, read_jsonl, write_jsonl
from tests.support.requests import parse_payload
from tests.support.vision import Oracle, random_image

pytestmark = pytest.mark.once


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    return Oracle("llava", tmp_path_factory.mktemp("vision"))


@pytest.fixture
def photos(tmp_path):
    for seed, name in enumerate(("b.png", "a.PNG", "deep/c.bmp")):
        (file := tmp_path / "photos" / name).parent.mkdir(exist_ok=True)
        random_image(seed).save(file)
    return tmp_path / "photos"


def handrail(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments), "--threads", "1"], catch_exceptions=False).stdout


def test_a_folder_and_a_schema_give_rows_of_json_and_resume(oracle, photos, tmp_path):
    for stray in (".DS_Store", "._a.png", "Thumbs.db", "notes.txt", "broken.jpg"):
        (photos / stray).write_text("no image")
    properties = {"kind": {"enum": ["cat", "dog"]}, "ok": {"type": "boolean"}}
    (schema := tmp_path / "schema.json").write_text(
        json.dumps({"properties": properties, "required": [*properties], "type": "object"})
    )
    command = ["batch", oracle.folder, photos, out := photos / "out.csv", "--prompt", "What?", "--schema", schema]
    command += ["--runner", "sequential"]
    assert "4 rows, 1 with an error (the first is row 3)" in handrail(*command)
    rows, whole = read_csv(out), out.read_bytes()
    assert list(rows[0]) == ["input_row", "image", "folder", "kind", "ok", "error"]
    assert [row["image"] for row in rows] == ["a.PNG", "b.png", "broken.jpg", "deep/c.bmp"]
    assert [row["kind"] in ("cat", "dog") for row in rows] == [True, True, False, True]
    out.write_bytes(whole[: whole.index(b"b.png")])
    handrail(*command)
    assert out.read_bytes() == whole
    random_image(9).save(photos / "b.png")
    with pytest.raises(BatchError, match="the input is another one"):
        handrail(*command)


def test_the_loss_on_an_image_is_transformers(oracle, photos):
    (data := photos / "labels.csv").write_text("Photo,label\nb.png,red\ndeep\\c.bmp,tan\nnone.png,red\n")
    flags = ["--image-column", "photo", "--prompt", "What?", "--expected", "label", "--max-new-tokens", 1, "--json"]
    results = json.loads(handrail("eval", oracle.folder, data, *flags))
    first, second, missing = (example["replies"][0] for example in results["examples"])
    for reply, seed, label in ((first, 0, "red"), (second, 2, "tan")):
        ids = oracle.processor.tokenizer.encode(f"{label}</s>")
        logits = oracle.model(**oracle.inputs([[random_image(seed), "What?"]], ids[:-1])).logits[0, -len(ids) :]
        assert reply["loss"] == pytest.approx(
            torch.nn.functional.cross_entropy(logits, torch.tensor(ids)).item(), abs=1e-3
        )
    assert "'none.png' is not a file" in missing["error"]


@pytest.mark.parametrize(
    ("row", "template", "count"),
    [
        ({"inputs": "Hi", "image": "b.png"}, None, 1),
        ({"inputs": "Hi", "images": ["b.png", "a.PNG"]}, None, 2),
        ({"inputs": "Hi", "image": {"bytes": None, "path": "b.png"}}, None, 1),
        ({"messages": [{"role": "user", "content": ["Hi", {"type": "image"}]}], "images": ["b.png"]}, None, 1),
        ({"question": "Hi", "image": "b.png"}, "{question} {image}", 1),
        ({"inputs": "Hi", "image": "b.png"}, "{input} {image}", 1),
        ({"inputs": "Hi", "image": ""}, None, 0),
    ],
)
def test_a_rows_files_reach_its_prompt(oracle, photos, row, template, count):
    flags = {"prompt_template": template}
    [read] = make_job_spec(
        str(oracle.folder), flags, write_jsonl(photos / "in.jsonl", [row]), ColumnMapping()
    ).source.rows()
    [request] = parse_payload(read.payload, Settings(**flags))
    prompt = request.prompt
    images = prompt.messages[0]["images"] if "messages" in row else [*prompt.images, *prompt.fields.values()]
    files = [(photos / name).read_bytes() for name in ("b.png", "a.PNG")[:count]]
    assert [image.source for image in images if isinstance(image, Image)] == files and "Hi" in repr(prompt)


def test_a_path_stays_in_the_inputs_folder_unless_another_is_given(photos):
    (photos / "deep/link.png").symlink_to(photos / "b.png")
    os.mkfifo(photos / "deep/pipe.png")
    inside, wider = ImageFiles((photos / "deep",), 10_000), ImageFiles((photos / "deep", photos), 10_000)
    for path in ("../b.png", "..\\b.png", str(photos / "b.png"), "link.png"):
        with pytest.raises(InputError, match="outside the input's folder"):
            inside.digest(path, "image")
        assert wider.digest(path, "image") == wider.digest("b.png", "image")
    for path in ("pipe.png", ".", "a\0b", "a." * 3000, 5):
        with pytest.raises(InputError):
            inside.digest(path, "image")
    with pytest.raises(InputError, match="max_image_bytes"):
        ImageFiles((photos,), 10).digest("b.png", "image")


def test_a_column_named_image_stays_data_for_a_text_model_and_for_a_job_begun_so(oracle, tiny_repo, photos):
    source, out = write_jsonl(photos / "in.jsonl", [{"inputs": "Hi", "image": "gone.png"}] * 2), photos / "out.jsonl"
    assert make_job_spec(str(tiny_repo), {}, source, ColumnMapping()).source.image_column is None
    command = ["batch", oracle.folder, source, out, "--max-new-tokens", 1, "--runner", "sequential"]
    with pytest.raises(BatchError, match="none of the images can be read"):
        handrail(*command)
    handrail(*command, "--image-column", "")
    whole, job = read_jsonl(out), json.loads((photos / "out.jsonl.resume").read_text())
    released = {name: value for name, value in job.items() if name not in ("image_column", "prompt", "reading")}
    (photos / "out.jsonl.resume").write_text(json.dumps(released))
    write_jsonl(out, whole[:1])
    assert "0 with an error" in handrail(*command) and read_jsonl(out) == whole


def test_images_that_cannot_be_asked_about_are_refused(oracle, tiny_repo, photos):
    def job_spec(model=oracle.folder, path=photos, prompt="What?", **options):
        return make_job_spec(str(model), {}, path, ColumnMapping(prompt=prompt), **options)

    shutil.rmtree(photos / "deep")
    (empty := photos / "empty").mkdir()
    (table := photos / "in.csv").write_text("file,prompt\nb.png,Hi\n")
    for cause, options in {
        "has no vision tower": {"model": tiny_repo},
        "with --prompt TEXT": {"prompt": None},
        "a folder with no images": {"path": empty},
        "Give --image-column": {"path": table},
        "Did you mean file": {"path": table, "prompt": None, "image_column": "files"},
        "is not a folder": {"image_root": table},
    }.items():
        with pytest.raises(BatchError, match=cause):
            job_spec(**options)


def test_a_mark_and_a_parts_path_show_the_model_the_same_image(oracle, photos, tmp_path):
    def chat(content):
        return {"messages": [{"role": "user", "content": content}]}

    parts = [{"type": "text", "text": "What?"}, {"type": "image", "path": "b.png"}]
    marked = [chat("What?<image>") | {"images": [name]} for name in ("b.png", "a.PNG")]
    data, out = write_jsonl(photos / "rows.jsonl", [chat(parts), *marked]), tmp_path / "out.jsonl"
    write_jsonl(data, [row | {"details": True, "max_new_tokens": 1, "temperature": 0} for row in read_jsonl(data)])
    handrail("batch", oracle.folder, data, out, "--runner", "sequential")
    by_path, by_mark, other = (row["details"]["tokens"][0]["logprob"] for row in read_jsonl(out))
    assert by_path == pytest.approx(by_mark, abs=1e-6) and by_path != pytest.approx(other, abs=1e-6)
