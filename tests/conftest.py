import gc
import logging
import os
import shutil
from contextlib import suppress
from types import SimpleNamespace

import pytest

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
# Tests run one process to a core, and tiny models gain nothing from more threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("HANDRAIL_THREADS", "1")
os.environ.setdefault("HANDRAIL_DISK_CACHE_BYTES", "0")  # or the tests would fill the developer's own cache

pytest_plugins = ["tests.support.missing_packages"]

with suppress(ModuleNotFoundError):  # a machine that runs only the GPU tests may lack it
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=60,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


def pytest_collection_finish():
    """All that the tests import stays, and walking it would make each full collection take a second."""
    gc.freeze()


@pytest.fixture(autouse=True)
def own_logging():
    """A command sets up logging for its process, which must not reach later tests."""
    loggers = [
        logging.getLogger(name) for name in ("handrail", "handrail.service.assembly", "handrail.service.adapters")
    ]
    before = [(logger.level, list(logger.handlers), logger.propagate) for logger in loggers]
    yield
    for logger, (level, handlers, propagate) in zip(loggers, before, strict=True):
        logger.setLevel(level)
        logger.handlers, logger.propagate = handlers, propagate


@pytest.fixture(scope="session")
def smol():
    """A handler on the real SmolLM2-135M-Instruct, with default settings."""
    from handrail import EndpointHandler
    from tests.support.models import SMALL

    with EndpointHandler(SMALL) as handler:
        yield handler


@pytest.fixture(scope="session")
def tiny_repo(tmp_path_factory):
    """A folder with a tiny random Llama and SmolLM2's tokenizer. Copy it before changing it."""
    from tests.support.models import save, tiny

    return save(tiny(), tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """A handler on a tiny vision-language model, with the adapter "acme". It answers with twelve letters."""
    from handrail import EndpointHandler
    from tests.support.vision import Oracle

    root = tmp_path_factory.mktemp("seeing")
    oracle = Oracle("llava", root / "base")
    adapted = oracle.adapted(root / "acme", target_modules="all-linear")
    settings = {"adapters": {"acme": str(root / "acme")}, "max_new_tokens": 12, "temperature": 0}
    settings |= {"grammar": {"type": "regex", "value": "[a-z]{13}"}, "frequency_penalty": 2}
    with EndpointHandler(oracle.folder, **settings) as handler:
        yield SimpleNamespace(
            oracle=oracle, adapted=adapted, settings=settings, handler=handler, service=handler._service
        )


@pytest.fixture(scope="session")
def family_repos(tmp_path_factory):
    """A folder for each family in `models` that this transformers builds. Beside it is NAME-lora."""
    from handrail.checkpoint.versions import IS_5
    from tests.support.families import DESCRIBED, FAMILIES, UnbuiltError, save_family, save_lora

    root, repos = tmp_path_factory.mktemp("families"), {}
    for family in filter(FAMILIES.__contains__, DESCRIBED):
        with suppress(*(() if IS_5 else [UnbuiltError])):
            save_lora(save_family(family, root / family), root / family, root / f"{family}-lora")
            repos[family] = root / family
    return repos


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    from tests.support.uploads import small, upload

    folder = tmp_path_factory.mktemp("original")
    return folder, upload(small(), folder)


@pytest.fixture
def model(original):
    """What `repo` holds. Shared: do not change it."""
    return original[1]


@pytest.fixture
def repo(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "repo")
