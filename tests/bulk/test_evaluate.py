"""`handrail.evaluate`. `test_tables.py` compares its figures with those of the command."""

import itertools

import pytest
from pydantic import BaseModel

from handrail import EndpointHandler, InputError, evaluate

ROWS = [{"city": "a", "label": "Paris"}, {"city": "b", "label": "paris."}, {"city": None, "label": "Paris"}]
COLUMNS = {"column": "city", "expected": "label"}


def test_the_figures_and_the_reports(scripted, capsys):
    handler, _ = scripted()
    found = evaluate(handler, ROWS, **COLUMNS)
    assert (found.accuracy, found.rows, found.correct, found.failed) == (pytest.approx(1 / 3), 3, 1, 1)
    assert found.interval[0] < found.accuracy < found.interval[1] and found.loss > 0
    assert "33.3%" in str(found) and "<h1>33.3%</h1>" in found.to_html() and "examples" not in repr(found)
    assert capsys.readouterr().out == ""
    loose = evaluate(handler, itertools.cycle(ROWS), **COLUMNS, match="loose", limit=2, loss=False, progress=True)
    assert (loose.accuracy, loose.loss) == (1, None) and "2/2" in capsys.readouterr().err


def test_a_system_prompt_for_the_call_is_what_callers_get(scripted):
    rows = [{"prompt": "Hi", "completion": "Paris", "system": "Name a city."}]
    handler, _ = scripted()
    assert evaluate(handler, rows).results["own_prompt"]["system_prompt"] == "Name a city."
    assert evaluate(handler, rows, system_prompt="Name a city.").results["own_prompt"] is None


def test_a_schema_and_several_expected_columns(scripted):
    class Place(BaseModel):
        city: str
        size: int

    handler, _ = scripted('{"city": "Paris", "size": 2}')
    rows = [{"prompt": "Hi", "city": "Paris", "size": size} for size in (2, 3)]
    fields = evaluate(handler, rows, expected=["city", "size"], schema=Place).results["fields"]
    assert {name: field["accuracy"] for name, field in fields.items()} == {"city": 1, "size": 0.5}


def test_hooks_and_an_own_call_are_evaluated_and_never_see_the_answer(scripted):
    class Hooked(EndpointHandler):
        def postprocess(self, request, text):
            return request.fields.get("label", "hidden")

    class Own(EndpointHandler):
        def __call__(self, payload):
            return "hidden"

    for kind in (Hooked, Own):
        assert evaluate(scripted(kind=kind)[0], [{"city": "a", "label": "hidden"}, ROWS[0]], **COLUMNS).correct == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"column": "city"}, "^data: the list has no row that can be scored.* Give `expected`, one of 'label'"),
        ({"column": "city", "expected": "lable"}, "Did you mean label"),
        ({"column": "city", "expected": 3}, "^expected: should be a name"),
        (COLUMNS | {"match": "near"}, "^match: should be one of exact"),
        (COLUMNS | {"num_return_sequences": 2, "do_sample": True}, "^num_return_sequences: "),
        ({"column": 0}, "^column: should be one column's name"),
        ({"column": ["city"]}, "^column: should be one column's name"),
        ({"template": 3}, "^template: should be a string"),
        (COLUMNS | {"limit": 0}, "^limit: "),
        (COLUMNS | {"against": "int8"}, "^against: .* give a path"),
        (COLUMNS | {"adapter_id": "acme"}, "^adapter_id: "),
        (COLUMNS | {"temprature": 0}, "Did you mean temperature"),
        ({"data": "absent.csv"}, "^data: The input absent.csv does not exist"),
        ({"data": []}, "^data: the list has no rows"),
        ({"model": ROWS}, "^model: should be an EndpointHandler"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_refused_with_its_fix(handler, options, cause):
    with pytest.raises(InputError, match=cause):
        evaluate(**{"model": handler, "data": ROWS} | options)


def test_a_row_that_asks_for_several_replies_fails_alone(handler):
    row = {"inputs": "Hi", "expected": "a"}
    assert evaluate(handler, [row, row | {"num_return_sequences": 2, "do_sample": True}]).failed == 1


@pytest.mark.parametrize("reply", ["billing", "0"])
def test_a_class_label_is_expected_as_the_model_spells_it(scripted, tmp_path, reply):
    datasets = pytest.importorskip("datasets")
    data = datasets.Dataset.from_dict({"city": ["a", "b"], "label": [0, 1]})
    data = data.cast_column("label", datasets.ClassLabel(names=["billing", "shipping"]))
    data.to_parquet(tmp_path / "rows.parquet")
    data.save_to_disk(tmp_path / "saved")
    handler, _ = scripted(reply)
    for rows in (data, data.data.table, tmp_path / "rows.parquet", tmp_path / "saved"):
        found = evaluate(handler, rows, **COLUMNS)
        assert (found.correct, found.results["examples"][0]["expected"]) == (1, reply)
