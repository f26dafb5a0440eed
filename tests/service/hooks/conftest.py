import shutil
import sys
from contextlib import contextmanager

import pytest

from tests.support.deploy import model_folder, witnesses
from tests.support.server import serving


@pytest.fixture(scope="package")
def _model(tmp_path_factory):
    return model_folder(tmp_path_factory.mktemp("model"))


@pytest.fixture
def folder(_model, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    return shutil.copytree(_model, tmp_path / "model")


@pytest.fixture
def served(folder, monkeypatch):
    made = witnesses(monkeypatch)

    @contextmanager
    def served(cls, **settings):
        with cls(folder, **settings) as handler, serving(handler._service) as live:
            yield handler, live, made[-1]

    return served
