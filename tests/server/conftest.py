import pytest

from handrail.opening.checkpoint import open_checkpoint
from tests.support import versions
from tests.support.server import parrot_service, serving, wait_until


@pytest.fixture(scope="session")
def checkpoint(tiny_repo):
    return open_checkpoint(str(tiny_repo), {})


@pytest.fixture(scope="session")
def _shared(checkpoint):
    service, parrot = parrot_service(checkpoint)
    with serving(service) as live:
        yield service, parrot, live
    service.close()


@pytest.fixture
def parrot(_shared):
    service, parrot, _ = _shared
    yield parrot
    parrot.pause = 0
    parrot.open.set()
    wait_until(lambda: service.engine.scheduler_stats.running == service.engine.scheduler_stats.waiting == 0)


@pytest.fixture
def service(_shared, parrot):
    return _shared[0]


@pytest.fixture
def live(_shared, parrot):
    return _shared[2]


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    return versions.train(tmp_path_factory.mktemp("trained"))


@pytest.fixture
def folder(trained, tmp_path):
    """A folder with a copy of each version, which the test may change."""
    return versions.copies(trained, tmp_path)
