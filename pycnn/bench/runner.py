"""Runs a case: every implementation is checked, and those that pass race each other."""

from collections.abc import Collection, Iterator
from functools import partial
from typing import NamedTuple, Self

from pycnn.bench import implementations
from pycnn.bench.cases import Case
from pycnn.bench.implementations import Implementation
from pycnn.bench.nets import TrainingStep
from pycnn.bench.results import Failure, Row, row_of, timed_row
from pycnn.bench.timing import Timing, race, settle
from pycnn.bench.workloads import Results
from pycnn.children import Environment, Worker, WorkerError
from pycnn.reference import Values, first_excess, relative_error

# A peer must be right, but is not dropped for rounding more coarsely than pycnn allows itself.
_PEER_LEEWAY = 5
# Adam's first steps follow each gradient's sign, so rounding alone moves the loss a little.
_PROGRESS_TOLERANCE = {"float32": 0.01, "tf32": 0.1, "float16": 0.25, "bfloat16": 0.25}


class Standard(NamedTuple):
    """The results that an implementation must give, and who says so."""

    source: str
    values: Values

    @classmethod
    def set_by(cls, implementation: Implementation, results: Results) -> Self:
        return cls(str(implementation), {name: parts[0] for name, parts in results.items()})

    def mismatch(self, case: Case, implementation: Implementation, results: Results) -> str | None:
        ours = implementation.library == "pycnn"
        names = [name for name in self.values if ours or name in results]
        if not names:
            return "it gave nothing to check"
        setups = case.setup, implementation.setup(case)

        def judged(name: str) -> tuple[str, float, float]:
            if isinstance(case, TrainingStep):
                progress = max(_PROGRESS_TOLERANCE[setup.precision] for setup in setups)
                allowed = progress / (5 if name == "loss" else 1)
            else:
                allowed = max(setup.tolerance for setup in setups) * (1 if ours else _PEER_LEEWAY)
            error = max(relative_error(part, self.values[name]) for part in results[name])
            return name, error, allowed

        return first_excess(map(judged, names), self.source)


class Runner:
    """Keeps one worker for each library and environment, from case to case."""

    def __init__(self, torch_modes: Collection[str], rounds: int) -> None:
        self._torch_modes = torch_modes
        self._rounds = rounds
        self._workers: dict[tuple[str, Environment], Worker] = {}
        self._busy: Worker | None = None  # whose threads may still be spinning

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._close(set(self._workers.values()))

    def run(self, case: Case, peers: Collection[str]) -> tuple[list[Row], list[Failure]]:
        verdicts = dict(self._check(case, peers))
        failures = [Failure.of(case, str(each), why) for each, why in verdicts.items() if why]
        rows, failed = [], {self._worker(each) for each, why in verdicts.items() if why}
        try:
            rows = self._measure(case, [each for each, why in verdicts.items() if not why])
            for worker in set(self._workers.values()) - failed:
                worker.call(implementations.finish, case)
        except WorkerError as error:
            failures.append(Failure.of(case, "the race", str(error)))
            failed = set(self._workers.values())
        self._close(failed)  # an error on a GPU poisons its process
        return rows, failures

    def _check(
        self, case: Case, peers: Collection[str]
    ) -> Iterator[tuple[Implementation, str | None]]:
        """Each implementation that has the op, with what is wrong with it, if anything."""
        lineup = list(implementations.lineup(case, peers, self._torch_modes))
        workers = list(map(self._worker, lineup))  # they start side by side
        values, expected = case.prepare()
        reference = Standard("the reference", expected) if expected else None
        # A deep net's first steps differ between precisions, so each has a standard of its own.
        firsts: dict[bool, Standard] = {}
        for implementation, worker in zip(lineup, workers, strict=True):
            try:
                results = worker.call(implementations.start, implementation, case, values)
            except WorkerError as error:
                yield implementation, str(error)
                continue
            if results is not None:
                own = Standard.set_by(implementation, results)
                wide = implementation.in_float32 or (implementation.is_default and True in firsts)
                standard = reference or firsts.setdefault(wide, own)
                yield implementation, standard.mismatch(case, implementation, results)

    def _measure(self, case: Case, sound: list[Implementation]) -> list[Row]:
        rows = {each.name: row_of(case, each.name) for each in sound}
        if not case.setup.simulated:
            timings = self._race(case, sound)
            for name, row in rows.items():
                modes = {c.mode: t for c, t in timings.items() if c.name == name}
                # A row in another precision has no place under this one's roofline.
                row |= timed_row(case, modes, rates="default" not in modes)
        for each in sound:
            if each.library == "pycnn":
                rows[each.name] |= self._worker(each).call(implementations.facts, each, case)
        return list(rows.values())

    def _race(self, case: Case, sound: list[Implementation]) -> dict[Implementation, Timing]:
        for worker in {self._worker(each) for each in sound}:
            worker.call(settle)
        settle()
        self._busy = None
        return race({each: partial(self._seconds, case, each) for each in sound}, self._rounds)

    def _seconds(self, case: Case, implementation: Implementation, calls: int) -> float:
        worker = self._worker(implementation)
        if self._busy and self._busy is not worker:
            self._busy.call(settle)
        self._busy = None if implementation.on_gpu(case) else worker
        return worker.call(implementations.seconds, implementation, calls)

    def _worker(self, implementation: Implementation) -> Worker:
        key = implementation.library, implementation.environment
        if key not in self._workers:
            self._workers[key] = Worker(implementation.environment)
        return self._workers[key]

    def _close(self, workers: set[Worker]) -> None:
        self._workers = {key: each for key, each in self._workers.items() if each not in workers}
        for worker in workers:
            worker.close()
