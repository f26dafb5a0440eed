import errno
import json
import shutil
from io import FileIO
from pathlib import Path
from types import SimpleNamespace

import pytest

from handrail.batch import output as output_module
from handrail.batch.job import run_job
from handrail.batch.spec import JobSpec
from handrail.bulk.answers import row_seed
from handrail.core.errors import BatchError
from handrail.data.mapping import ColumnMapping
from handrail.data.source import Source
from tests.support.batch import mixed_rows, read_csv, read_jsonl, run_on, write_jsonl

pytestmark = pytest.mark.once

STORED = Path(__file__).parent / "format_1"
PROVENANCE = {"model": "m", "settings": {"dtype": "float32"}}


def _echo(rows):
    for row in rows:
        yield row, {"error": row.fault} if row.fault else {"generated_text": row.payload["inputs"]}


echo = SimpleNamespace(provenance=PROVENANCE, answer=_echo)


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "in.jsonl", mixed_rows(9))


@pytest.fixture(params=["out.jsonl", "out.csv"])
def out(request, tmp_path):
    return tmp_path / request.param


def test_a_cut_at_any_byte_resumes_to_the_same_file(source, out, monkeypatch):
    monkeypatch.setattr(output_module.os, "fsync", lambda _: None)
    counts, whole = run_on(echo, source, out).counts, out.read_bytes()
    assert (counts.rows, counts.errors, counts.first_error) == (9, 1, 8)
    for size in range(len(whole) + 1):
        out.write_bytes(whole[:size] + b"\0" * (size % 2 * 40))  # a power cut can leave zeros
        summary = run_on(echo, source, out)
        assert (out.read_bytes(), summary.counts) == (whole, counts), size
    assert summary.resumed_after == 9


def test_another_job_is_refused_and_nothing_changes(source, out):
    run_on(echo, source, out)
    out.write_bytes(begun := out.read_bytes()[:-9])
    other = write_jsonl(source.with_name("other.jsonl"), mixed_rows(10))
    for cause, path, changes in [
        ("the input is another one", other, {}),
        ("the model is another one", source, {"provenance": PROVENANCE | {"model": "n"}}),
        (
            "top_k was unset and is 2",
            source,
            {"provenance": PROVENANCE | {"settings": {"dtype": "float32", "top_k": 2}}},
        ),
        ("--template was unset", source, {"template": "{id}"}),
    ]:
        with pytest.raises(BatchError, match=cause):
            run_on(echo, path, out, **changes)
        assert out.read_bytes() == begun
    out.unlink()
    assert run_on(echo, other, out).counts.rows == 10


def test_a_file_that_is_not_ours_or_was_edited_is_left_alone(source, out):
    out.write_text("precious")
    with pytest.raises(BatchError, match="exists, with no"):
        run_on(echo, source, out)
    with pytest.raises(BatchError, match="both the input and the output"):
        run_on(echo, source, source)
    assert out.read_text() == "precious"
    out.unlink()
    run_on(echo, source, out)
    out.write_bytes(edited := out.read_bytes().replace(b"\n3,", b"\n4,").replace(b'row": 3', b'row": 4'))
    with pytest.raises(BatchError, match="row 3 is not as it was written"):
        run_on(echo, source, out)
    for text, cause in [('{"format_version": 2}', "Upgrade Handrail"), ("[", "cannot be read")]:
        Path(f"{out}.resume").write_text(text)
        with pytest.raises(BatchError, match=cause):
            run_on(echo, source, out)
    assert out.read_bytes() == edited


def test_a_second_job_on_one_output_is_refused(source, out):
    def intrude(_):
        with pytest.raises(BatchError, match="Another job is writing"):
            run_on(echo, source, out)

    assert run_on(echo, source, out, progress=intrude).counts.rows == 9


def test_an_input_that_changes_stops_the_job(source, out):
    with pytest.raises(BatchError, match="changed while the job ran"):
        run_on(echo, source, out, progress=lambda counts: counts.rows == 2 and write_jsonl(source, mixed_rows(3)))


MISHAPS = {
    "deleted": Path.unlink,
    "replaced": lambda out: Path(shutil.copy(out, out.with_name("copy"))).replace(out),
    "truncated": lambda out: out.write_bytes(out.read_bytes()[:-30]),
}


@pytest.mark.parametrize("row", [3, 9])
@pytest.mark.parametrize("mishap", MISHAPS)
def test_an_output_that_changes_stops_the_job_and_resumes(source, out, mishap, row):
    run_on(echo, source, out)
    whole = out.read_bytes()
    out.unlink()
    with pytest.raises(BatchError, match="saved over while the job ran"):
        run_on(echo, source, out, progress=lambda counts: counts.rows == row and MISHAPS[mishap](out))
    run_on(echo, source, out)
    assert out.read_bytes() == whole


@pytest.mark.parametrize(("model", "cut", "cause"), [("n", 0, "model is another one"), ("m", 30, "saved over")])
def test_each_run_of_a_cluster_is_checked_before_it_is_written(source, out, model, cut, cause):
    left = []

    def where(job_spec, _):
        rows = list(job_spec.source.rows())
        yield PROVENANCE, _echo(rows[:4])
        left.append(out.read_bytes()[: -cut or None])
        out.write_bytes(left[0])
        yield PROVENANCE | {"model": model}, _echo(rows[4:])

    with pytest.raises(BatchError, match=cause):
        run_job(JobSpec("", {}, Source.survey(source, ColumnMapping())), out, where)
    assert [out.read_bytes()] == left


def test_a_full_disk_keeps_whole_rows_and_resumes(source, out, monkeypatch):
    run_on(echo, source, out)
    whole = out.read_bytes()
    out.unlink()

    class Small(FileIO):
        def write(self, data):
            if (room := 300 - out.stat().st_size) <= 0:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(data[:room])

    with monkeypatch.context() as patch, pytest.raises(BatchError, match="disk is full"):
        patch.setattr(output_module, "FileIO", Small)
        run_on(echo, source, out)
    assert out.read_bytes().endswith(b"\n")
    assert run_on(echo, source, out).resumed_after >= 3
    assert out.read_bytes() == whole


def test_no_text_becomes_a_formula(tmp_path):
    texts = ["=1+1", "+a", "-a", "@a", "\t=a", "\r=a", " \n=a", "＝a", "-1+A1"]
    rows = [{"=name": text, "inputs": text, "n": -5, "m": "-0.5"} for text in texts]
    run_on(echo, write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "out.csv")
    written = [(row["'=name"], row["generated_text"], row["n"], row["m"]) for row in read_csv(tmp_path / "out.csv")]
    assert written == [(f"'{text}", f"'{text}", "-5", "-0.5") for text in texts]


def test_own_fields_survive_whatever_their_names_and_text(tmp_path):
    own = {"error": 1, "source_error": 2, "generated_text": "\ud800\u2028", "nested": {"a": [float("inf")]}}
    run_on(echo, write_jsonl(tmp_path / "in.jsonl", [own | {"inputs": "a"}]), tmp_path / "out.jsonl")
    renamed = {"source_error": 1, "source_source_error": 2, "source_generated_text": "\ud800\u2028"}
    assert read_jsonl(tmp_path / "out.jsonl") == [
        {"input_row": 1, **renamed, "nested": {"a": [None]}, "generated_text": "a"}
    ]


def test_a_job_stored_in_format_1_resumes(out):
    """The first release wrote these fixture files. Never change them: add a folder for another format."""
    shutil.copytree(STORED, out.parent, dirs_exist_ok=True)
    assert json.loads(Path(f"{out}.resume").read_text())["format_version"] == 1
    assert run_on(echo, out.parent / "in.csv", out).resumed_after == 1
    rows = (read_csv if out.suffix == ".csv" else read_jsonl)(out)
    assert [(row["id"], row["generated_text"]) for row in rows] == [("a", "written before"), ("b", "two")]
    assert row_seed(0, 1, 0) == 5085564088373426
