import os

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
# Tests run one process to a core, and tiny models gain nothing from more threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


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
