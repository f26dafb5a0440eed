import shutil

import pytest

from tests.support.uploads import small, upload


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    return folder, upload(small(), folder)


@pytest.fixture
def model(original):
    """What `repo` holds. Shared: do not change it."""
    return original[1]


@pytest.fixture
def repo(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "repo")
