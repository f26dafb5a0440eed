"""A job that a release began goes on with the meaning that its rows had in that release."""

import shutil

import pytest

from tests.released import record
from tests.released.record_jobs import INPUTS, JOBS, arguments
from tests.support.batch import read_csv

pytestmark = pytest.mark.once


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize("release", ["438e87a", "eb40471"])
def test_a_job_resumes_to_the_releases_bytes_however_often_it_is_stopped(release, name, tmp_path):
    whole, output = (INPUTS / release / name).read_bytes(), tmp_path / name
    shutil.copy(INPUTS / release / f"{name}.resume", tmp_path)
    for kept in (10, len(whole) // 2):  # the second run reads the `.resume` file that the first has rewritten
        output.write_bytes(whole[:kept])
        record.run(*arguments(output))
        assert output.read_bytes() == whole


def test_a_new_job_gives_the_same_rows_their_present_meaning(tmp_path):
    record.run(*arguments(output := tmp_path / "table.csv"))
    old, new = (read_csv(file) for file in (INPUTS / "eb40471/table.csv", output))
    assert int(new[0]["input_length"]) > int(old[0]["input_length"])  # `system` is now the system prompt
    assert int(new[1]["input_length"]) < int(old[1]["input_length"])  # and JSON in a cell is a chat
