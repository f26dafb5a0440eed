from contextlib import ExitStack

import pytest

from handrail import EndpointHandler
from tests.support.deploy import model_folder, witnesses


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return model_folder(tmp_path_factory.mktemp("bulk"))


@pytest.fixture(scope="package")
def handler(folder):
    """A handler on a tiny random model, whose queue is short."""
    with EndpointHandler(folder, max_new_tokens=4, max_batch_size=4, max_queue=8) as handler:
        yield handler


@pytest.fixture
def scripted(folder, monkeypatch):
    """Return a function that makes a handler whose model writes a given text, and returns it with that model."""
    made = witnesses(monkeypatch)

    def load(script=" Paris", kind=EndpointHandler, **settings):
        handler = handlers.enter_context(kind(folder, **settings))
        made[-1].script = script
        return handler, made[-1]

    with ExitStack() as handlers:
        yield load
