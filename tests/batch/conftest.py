from contextlib import closing

import pytest

from handrail.batch.job import Order, Worker


@pytest.fixture(scope="package")
def worker(tiny_repo):
    with closing(Worker(Order(str(tiny_repo), {"max_new_tokens": 4, "threads": 1}, None))) as worker:
        yield worker
