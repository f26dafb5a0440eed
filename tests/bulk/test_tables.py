"""Objects of pandas, datasets and Arrow get what the same rows in a file get from `batch` and `eval`."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import handrail
from handrail import EndpointHandler, InputError
from handrail.cli.app import app
from tests.support.batch import mixed_rows, read_jsonl, write_jsonl
from tests.support.deploy import write_files
from tests.support.uploads import upload_adapter

pytestmark = pytest.mark.once
pd, datasets, pa = map(pytest.importorskip, ("pandas", "datasets", "pyarrow"))

ADAPTERS = {"sum": 'prompt_template = "{a}+{b}="\nreply_keys = { generated_text = "total" }', "plain": ""}
WORDS = ["Ann", "was charged twice", "9 lives", "Zoë?"]
LAYOUTS = {
    "alpaca": [{"instruction": "Sort", "input": word if word != "Ann" else None, "output": "x"} for word in WORDS],
    "messages": [
        {"messages": [{"role": role, "content": text} for role, text in turns], "id": number}
        for number, word in enumerate(WORDS)
        for turns in [[("system", "Be brief."), ("user", word), ("assistant", "x")]]
    ],
    "text": [{"text": f"### Question:\n{word}\n\n### Answer:\n{word[0]}"} for word in WORDS],
    "adapters": [
        {"prompt": "Hi", "a": None, "b": None, "adapter_id": None, "completion": "x"},
        {"prompt": None, "a": "1", "b": "2", "adapter_id": "sum", "completion": "x"},
        {"prompt": "Hi", "a": None, "b": None, "adapter_id": "plain", "completion": "x"},
        {"prompt": None, "a": None, "b": None, "adapter_id": None, "completion": "x"},
    ],
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A handler with named adapters that samples, and a function that runs a command with the same settings."""
    root = tmp_path_factory.mktemp("tables")
    upload_adapter(root / "adapter", root / "base")
    for name, toml in ADAPTERS.items():
        write_files(shutil.copytree(root / "adapter", root / name), {"handrail.toml": toml})
    named = ",".join(f"{name}={root / name}" for name in ADAPTERS)

    def run(command, *words):
        words = (command, root / "base", *words, "--adapters", named, "--max-new-tokens", 5, "--temperature", 1)
        done = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return done.stdout

    settings = {"adapters": {name: str(root / name) for name in ADAPTERS}, "max_new_tokens": 5, "temperature": 1}
    with EndpointHandler(root / "base", **settings) as handler:
        yield handler, run, (root / "base", settings)


def as_written(results):
    return [{"input_row": number, **each.columns, **each.reply} for number, each in enumerate(results, 1)]


def tables(rows, file):
    """Write the rows to a Parquet file, and return them as each kind of table."""
    pd.DataFrame(rows).to_parquet(file)
    dataset = datasets.Dataset.from_list(rows)
    frames = pd.DataFrame(rows, index=range(len(rows), 0, -1)), pd.read_parquet(file).convert_dtypes()
    return *frames, dataset, dataset.with_format("pandas"), dataset.to_iterable_dataset(), pa.Table.from_pylist(rows)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_table_gets_what_batch_writes(model, layout, tmp_path):
    handler, run, _ = model
    given = tables(LAYOUTS[layout], tmp_path / "in.parquet")
    run("batch", tmp_path / "in.parquet", tmp_path / "out.jsonl", "--seed", 3)
    written = read_jsonl(tmp_path / "out.jsonl")
    assert sum("error" in row for row in written) == (layout == "adapters")
    for table in given:
        assert as_written(handler.map(table, seed=3)) == written, type(table)


def test_dicts_get_what_batch_writes_for_json_lines(model, tmp_path):
    handler, run, _ = model
    run("batch", write_jsonl(tmp_path / "in.jsonl", mixed_rows(60)), tmp_path / "out.jsonl")
    assert as_written(handler.map(mixed_rows(60))) == read_jsonl(tmp_path / "out.jsonl")


def test_an_adapter_for_the_whole_call_brings_its_own_fields(model):
    handler, *_ = model
    [result] = handler.map(pd.DataFrame({"a": [1], "b": [2]}), adapter_id="sum", temperature=0)
    assert [result.reply] == handler({"inputs": {"a": 1, "b": 2}, "adapter_id": "sum", "temperature": 0})
    assert result.text == result.reply["total"]


@pytest.mark.parametrize(
    "column",
    [
        lambda cells: pd.Series(cells, index=[30, 10, 10, 0]),
        lambda cells: pd.Series(cells, index=list("wxyz"), dtype="string"),
        lambda cells: pd.Series(cells, dtype="category"),
        lambda cells: np.array(cells),
        lambda cells: datasets.Dataset.from_dict({"text": cells})["text"],
        lambda cells: pa.chunked_array([cells]),
    ],
)
def test_a_column_is_answered_by_position_and_a_missing_cell_fails_alone(handler, column):
    cells = ["Ann", None, "9 lives", "Zoë?"]
    results = handler.map(column(cells))
    assert results == handler.map(cells)
    assert [bool(each.error) for each in results] == [False, True, False, False]


def test_missing_cells_never_reach_a_prompt_as_text(scripted):
    handler, model = scripted()
    frame = pd.DataFrame({"size": [np.nan, 2.5, 1], "day": pd.to_datetime(["2026-01-02", None, "2026-01-03"])})
    results = handler.map(frame, template="{size} on {day}")
    assert [(each.error or "").partition(":")[0] for each in results] == ["size", "day", ""]
    assert "1.0 on 2026-01-03" in model.prompt
    assert frame.join(pd.DataFrame(results, index=frame.index))["text"][2] == "Paris"


def test_tables_that_cannot_be_read_are_refused_with_the_fix(handler):
    with pytest.raises(InputError, match="the DataFrame has no column .* It has 'text', 'label'. Give `column`"):
        handler.map(pd.DataFrame({"text": ["Hi"], "label": ["x"]}))
    with pytest.raises(InputError, match="two columns named 'prompt'"):
        handler.map(pd.DataFrame([["a", "b"]], columns=["prompt", "prompt"]))
    with pytest.raises(InputError, match="pick one split"):
        handler.map(datasets.DatasetDict(test=datasets.Dataset.from_dict({"prompt": ["Hi"]})))


def test_images_may_be_paths_or_a_datasets_own(seeing, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 255, (2, 32, 32, 3), np.uint8)
    for number, each in enumerate(pixels):
        Image.fromarray(each).save(tmp_path / f"{number}.png")
    columns = {"prompt": ["Look."] * 2, "image": [str(tmp_path / f"{number}.png") for number in (0, 1)]}
    payloads = ({"inputs": {"text": "Look.", "image": file.read_bytes()}} for file in sorted(tmp_path.iterdir()))
    replies = [seeing.handler(payload)[0] for payload in payloads]
    dataset = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    assert [each.reply for each in seeing.handler.map(dataset)] == replies
    assert [each.reply for each in seeing.handler.map(pd.DataFrame(columns), image_root=tmp_path)] == replies
    with pytest.raises(InputError, match="leads outside .* give `image_root`"):
        seeing.handler.map(pd.DataFrame(columns))


def scores(results):
    """Return what does not depend on the clock, or on the names of the model and the data."""
    own = results["own_prompt"] and {name: results["own_prompt"][name] for name in ("loss", "system_prompt")}
    names = ("accuracy", "interval", "rows", "failed", "loss", "loss_tokens", "confusion", "examples", "comparisons")
    return {name: results[name] for name in (*names, "first_prompt")} | {"own_prompt": own}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_evaluate_gives_what_the_command_prints(model, layout, tmp_path):
    handler, run, (path, settings) = model
    frame, _, dataset, *_ = tables(LAYOUTS[layout], file := tmp_path / "in.parquet")
    printed = scores(json.loads(run("eval", file, "--json", "--against", "plain")))
    assert printed["loss"] > 0 and bool(printed["own_prompt"]) == (layout in ("messages", "text"))
    for data in (frame, dataset, iter(LAYOUTS[layout]), file):
        assert scores(handrail.evaluate(handler, data, against="plain").results) == printed
    assert scores(handrail.evaluate(path, frame, against=["plain"], **settings).results) == printed


def test_evaluate_compares_a_named_adapter_with_the_base(model):
    handler, *_ = model
    found = handrail.evaluate(handler, LAYOUTS["alpaca"], adapter_id="plain", against="base").results["models"]
    assert [each["model"] for each in found] == ["plain", "base"]
    assert found[0]["loss"] != found[1]["loss"] == handrail.evaluate(handler, LAYOUTS["alpaca"]).loss
    sums = pd.DataFrame({"a": [1], "b": [2], "total": [3]})
    assert handrail.evaluate(handler, sums, expected="total", adapter_id="sum").results["first_prompt"].endswith("1+2=")
