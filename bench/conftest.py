"""pytest-benchmark suites on the cases of `pycnn bench`. Run them with `pytest bench`."""

import pytest

from pycnn.bench import catalogue
from pycnn.bench.session import checked_setup


def pytest_addoption(parser):
    parser.addoption("--device", help="cpu or cuda; by default, pycnn's own choice")
    parser.addoption("--precision", default="float32")
    parser.addoption("--kinds", default=",".join(catalogue.KINDS))
    parser.addoption("--suite", help="as for `pycnn bench`")


def pytest_generate_tests(metafunc):
    option = metafunc.config.getoption
    setup = checked_setup(option("device"), option("precision"))
    if setup.simulated:
        raise pytest.UsageError("The simulator gives counts, never times: use `pycnn bench`.")
    cases = [
        pytest.param(kind, case, id=f"{kind} {case.name} {case.pass_name}")
        for kind in option("kinds").split(",")
        for case in catalogue.cases(kind, setup, option("suite"))
    ]
    metafunc.parametrize(("kind", "case"), cases)
