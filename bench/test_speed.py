"""Each case is checked as `pycnn bench` checks it, then timed by pytest-benchmark."""

from pycnn.backends import get_device
from pycnn.bench import implementations
from pycnn.bench.runner import Standard


def test_speed(benchmark, kind, case):
    values, expected = case.prepare()
    *others, ours = (each for each in implementations.lineup(case, (), ()) if not each.environment)
    standard = expected and Standard("the reference", expected)
    for other in others:  # a compiled step must agree with the eager one
        standard = Standard.set_by(other, implementations.trial(other, case, values).results)
    trial = implementations.trial(ours, case, values)
    assert standard.mismatch(case, ours, trial.results) is None

    benchmark.group = f"{kind} {case.pass_name}"
    benchmark.extra_info |= {
        "device": get_device(case.setup.device).describe(),
        "calls": case.burst,
    }
    benchmark(trial.clock, trial.run)
