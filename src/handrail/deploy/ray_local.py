"""A Ray of one machine that stays on that machine."""

import os
import site
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def staying_local() -> Iterator[None]:
    """The variables under which Ray, imported and started inside the block, contacts no other host.

    By default it finds its address by a route to 8.8.8.8 and listens there. And even with the dashboard and usage
    statistics off, it asks the clouds' metadata services where it runs, unless its home holds a launcher's file.
    """
    with tempfile.TemporaryDirectory(prefix="handrail-ray-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        variables = {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this makes the node's address loopback
            "RAY_USAGE_STATS_ENABLED": "0",
            "HOME": home,
            # Models, the Hub token and packages stay where the real home has them.
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
            "PYTHONUSERBASE": site.getuserbase(),
        }
        before = {name: os.environ.get(name) for name in variables}
        _set(variables)
        try:
            yield
        finally:
            _set(before)


def _set(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
