"""Compiling beside profilers, the garbage collector, threads and forks."""

import cProfile
import gc
import os
import signal
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

from frontend_helpers import Box

import pycnn
import pycnn.nn.functional as F


def test_the_users_profiler_and_tracer_keep_working():
    box, lines = Box(2), []
    step, x = pycnn.compile(lambda x: x * box.value), pycnn.ones(1)
    with cProfile.Profile() as profile:
        assert [step(x).item() for box.value in (1, 1, 1, 2)] == [1, 1, 1, 2]
        Box(0)
    assert any(entry.code is Box.__init__.__code__ for entry in profile.getstats())

    def debugger(frame, event, arg):
        """Calls made from here, as from a debugger's prompt, cannot be observed."""
        if frame.f_code is Box.put.__code__:
            lines.extend(step(x).item() for box.value in (3, 3, 3, 4))

    earlier = sys.gettrace()
    sys.settrace(debugger)
    try:
        Box(0).put(0)
        traces = step.traces
        assert [step(x).item() for _ in range(5)] == [4] * 5 and sys.gettrace() is debugger
    finally:
        sys.settrace(earlier)
    assert lines == [3, 3, 3, 4] and step.traces <= traces + 2


def test_the_garbage_collectors_callbacks_and_finalisers_do_not_prevent_replays():
    class Cycle:
        def __del__(self):
            times.append(time.time())

    def clock(phase, info):
        times.append(time.time())

    # So many new lists start a collection.
    step, times = pycnn.compile(lambda x: x * len([[] for _ in range(10_000)])), []
    before = list(gc.callbacks)
    gc.callbacks.append(clock)
    try:
        for _ in range(4):
            x, garbage = pycnn.ones(1), Cycle()
            garbage.itself = garbage
            del garbage
            assert step(x).item() == 10_000
    finally:
        gc.callbacks.remove(clock)
    assert times and step.traces == 2 and gc.callbacks == before


def test_a_thread_that_the_function_waits_for_sees_its_work():
    total = pycnn.zeros(())
    with ThreadPoolExecutor(1) as pool:
        step = pycnn.compile(lambda: (total.add_(1), pool.submit(total.item).result())[1])
        assert [step() for _ in range(12)] == list(range(1, 13))


def test_threads_share_a_function_and_keep_their_own_errors():
    loss, x = pycnn.compile(F.cross_entropy), pycnn.tensor([[0.0, 1.0]])

    def call(label):
        try:
            return round(loss(x, pycnn.tensor([label])).item(), 3)
        except IndexError:
            return None

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(call, [0, 1, 2] * 100)) == [1.313, 0.313, None] * 100


def test_a_forked_child_can_call_what_another_thread_was_in():
    step, held, done = pycnn.compile(lambda x: x * 2), threading.Event(), threading.Event()

    def hold():
        with step._programs.lock:
            held.set()
            done.wait()

    (thread := threading.Thread(target=hold)).start()
    held.wait()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        if not (child := os.fork()):
            signal.alarm(20)
            os._exit(step(pycnn.ones(1)).item() != 2)
    done.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
