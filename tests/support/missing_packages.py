"""A pytest plugin by which a GPU test skips if a package that it needs is missing.

A machine with a card is often rented, offline and short of some package. Any other test still fails for the lack.
"""

import re
from importlib.util import find_spec

import pytest

_REASON = "needs the missing package"


def needs(*packages):
    """Return a mark for a test that would fail without these packages in some other way than by importing them."""
    missing = [package for package in packages if not find_spec(package)]
    return pytest.mark.skipif(bool(missing), reason=f"{_REASON} {', '.join(missing)}")


def _reason_to_skip(error):
    """Return a reason if the error, or a cause of it, is the failed import of a package that is not installed."""
    while error:
        package = (error.name or "").partition(".")[0] if isinstance(error, ModuleNotFoundError) else ""
        if package and package != "handrail" and not find_spec(package):
            return f"{_REASON} {package}"
        error = error.__cause__
    return None


class _GpuModule(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            if reason := _reason_to_skip(error):
                pytest.skip(reason, allow_module_level=True)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    """When only the GPU tests are run, skip a file whose own imports need a missing package."""
    return _GpuModule.from_parent(parent, path=module_path) if parent.config.option.markexpr == "gpu" else None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except Exception as error:
        if item.get_closest_marker("gpu") and (reason := _reason_to_skip(error)):
            pytest.skip(reason)
        raise


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    return (yield from pytest_runtest_call(item))


def pytest_terminal_summary(terminalreporter):
    """Name the missing packages, so that a run which skipped for them is not taken for a full one."""
    reasons = "\n".join(str(report.longrepr[-1]) for report in terminalreporter.stats.get("skipped", ()))
    if packages := sorted({name for names in re.findall(f"{_REASON} (.+)", reasons) for name in names.split(", ")}):
        terminalreporter.write_line(f"Tests were skipped because these packages are missing: {', '.join(packages)}")
