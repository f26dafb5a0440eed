import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.once
TESTS = """
import pytest
from tests.support.missing_packages import needs

@pytest.fixture
def wanting():
    import absent_in_fixture

@pytest.mark.gpu
class TestOnAGpu:
    def test_imports(self):
        try:
            import absent_in_test.part
        except ImportError as error:
            raise RuntimeError("failed to load") from error

    def test_fixture(self, wanting): ...

    @needs("pytest", "absent_in_mark")
    def test_mark(self): assert False

    @needs("pytest")
    def test_wrong_module(self):
        import json.absent

def test_on_a_cpu():
    import absent_in_test
"""


@pytest.mark.parametrize(
    ("marks", "outcome", "in_file"),
    [("gpu", "1 failed, 4 skipped, 1 deselected", "absent_in_file, "), ("", "2 failed, 3 skipped, 1 error", "")],
)
def test_only_a_gpu_test_skips_and_only_for_a_missing_package(tmp_path, marks, outcome, in_file):
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "test_whole.py").write_text("import absent_in_file")
    options = ["-p", "tests.support.missing_packages", "-o", "markers=gpu", "--continue-on-collection-errors"]
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "-m", marks, *options]
    printed = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True).stdout
    assert printed.splitlines()[-1].startswith(outcome)
    assert f"are missing: {in_file}absent_in_fixture, absent_in_mark, absent_in_test\n" in printed
