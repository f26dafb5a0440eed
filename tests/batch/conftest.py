from contextlib import closing

import pytest

from handrail.batch.model import JobModel
from handrail.batch.spec import JobSpec


@pytest.fixture(scope="package")
def worker(tiny_repo):
    with closing(JobModel(JobSpec(str(tiny_repo), {"max_new_tokens": 4, "threads": 1}, None))) as worker:
        yield worker
