from contextlib import closing

import pytest

from handrail.batch.job import JobSpec, Worker


@pytest.fixture(scope="package")
def worker(tiny_repo):
    with closing(Worker(JobSpec(str(tiny_repo), {"max_new_tokens": 4, "threads": 1}, None))) as worker:
        yield worker
