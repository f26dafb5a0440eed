import functools

import pytest

from tests.support.vision import Oracle, serving


@pytest.fixture(scope="session")
def oracles(tmp_path_factory):
    """By family. Copy an oracle's folder before changing it."""
    return functools.cache(lambda family: Oracle(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def oracle(oracles):
    return oracles("idefics3")


@pytest.fixture(scope="module")
def service(oracle):
    with serving(oracle.folder, runner="packed") as service:
        yield service
