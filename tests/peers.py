"""Libraries that `make test` does not install. A test that reaches for a missing one is skipped.

This is also a pytest plug-in, whose `--require-peers` makes such a skip a failure.
"""

import re
from importlib import import_module
from importlib.util import find_spec

import pytest

from pycnn.backends import DeviceUnavailable

# The skips that no installation could mend.
_EXCUSED = re.compile(r"\b(GPU|processor)\b")


class _Missing:
    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith("_") or attribute == "pytestmark":  # pytest looks for these
            raise AttributeError(attribute)
        pytest.skip(f"needs {self._name}, which `make dev` installs")


def optional(name, module=None):
    """The library or a module that needs it, or else an object that skips the test that uses it."""
    return import_module(module or name) if find_spec(name) else _Missing(name)


def pytest_addoption(parser):
    parser.addoption("--require-peers", action="store_true", help="a missing library is a failure")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    return (yield from _skipping_without_nvrtc())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    return (yield from _skipping_without_nvrtc())


def _skipping_without_nvrtc():
    try:
        return (yield)
    except DeviceUnavailable:
        pytest.importorskip("cuda.bindings", reason="the simulator needs NVRTC")
        raise


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _judged((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _judged((yield), collector.config)


def _judged(report, config):
    if report.skipped and config.getoption("require_peers"):
        reason = report.longrepr[-1]
        if not _EXCUSED.search(reason):
            report.outcome, report.longrepr = "failed", f"--require-peers forbids this: {reason}"
    return report
