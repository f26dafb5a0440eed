import shutil

import pytest

from tests.support.deploy import model_folder


@pytest.fixture(scope="session")
def _model(tmp_path_factory):
    return model_folder(tmp_path_factory.mktemp("model"))


@pytest.fixture
def folder(_model, tmp_path):
    return shutil.copytree(_model, tmp_path / "model")
