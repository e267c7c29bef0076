"""Optimisers and schedules that a compiled function makes, steps or changes."""

import functools
import math
from types import SimpleNamespace

import numpy as np
import pytest
from frontend_helpers import Box, both, leaf

import pycnn
from pycnn import optim


@pytest.mark.parametrize("restores", [False, True])
def test_a_rate_set_by_the_function(restores):
    def scenario(wrap):
        w = leaf([0], "cpu")
        optimiser = optim.SGD([w], 1)

        @wrap
        def step():
            (group,) = optimiser.param_groups
            group["lr"], w.grad = 0.5, pycnn.ones(1)
            optimiser.step()
            group["lr"] = 1 if restores else 0.5

        return [(step(), w.item()) for _ in range(5)]

    assert both(scenario).traces == (5 if restores else 2)


@pytest.mark.parametrize("kind", [optim.Adam, functools.partial(optim.SGD, momentum=0.9)])
def test_an_optimiser_made_by_the_function_starts_afresh(kind):
    def scenario(wrap):
        w = pycnn.ones(1, requires_grad=True)

        @wrap
        def step(x):
            (optimiser := kind([w], lr=0.1)).zero_grad()
            (w * x).sum().backward()
            optimiser.step()

        return [(step(pycnn.ones(1) * n), round(w.item(), 4)) for n in (1, 2, -3, 4, -5)]

    both(scenario)


def test_a_schedule_that_sets_what_the_function_reads():
    def scenario(wrap):
        phase = Box(0)
        optimiser = optim.SGD([pycnn.ones(1, requires_grad=True)], 0.1)
        scheduler = optim.lr_scheduler.LambdaLR(optimiser, lambda n: phase.put(n // 5) or 1)
        step = wrap(lambda x: (scheduler.step(), x * phase.value)[1])
        return [step(pycnn.ones(1)).item() for _ in range(7)]

    both(scenario)


class Delayed(optim.lr_scheduler.LRScheduler):
    def __init__(self, optimiser, later):
        self.later = later
        super().__init__(optimiser)

    def get_lr(self):
        if self.last_epoch > 3:
            self.later.step()
        return self.later.get_last_lr()


def note(log, n):
    log.append(n)


def extend(log, n):
    log += [n]


@pytest.mark.parametrize("change", [lambda log, n: log.append(n), note, extend])
@pytest.mark.parametrize("late", [False, True])
def test_a_schedule_that_changes_a_list_now_and_then(change, late):
    def scenario(wrap):
        log = []
        optimiser = optim.SGD([pycnn.ones(1, requires_grad=True)], 0.1)
        scheduler = optim.lr_scheduler.LambdaLR(
            optimiser, lambda n: (n == 5 and change(log, n)) or 1
        )
        if late:
            scheduler = Delayed(optimiser, scheduler)
        step = wrap(lambda x: (scheduler.step(), x * len(log))[1])
        return [step(pycnn.ones(1)).item() for _ in range(11)]

    both(scenario)


def test_a_schedule_that_reads_what_the_function_sets_and_restores():
    def scenario(wrap):
        gain = Box(1)
        optimiser = optim.SGD([pycnn.ones(1, requires_grad=True)], 0.1)
        scheduler = optim.lr_scheduler.LambdaLR(optimiser, lambda n: gain.value * n)

        @wrap
        def step(x):
            gain.value = 3
            scheduler.step()
            gain.value = 1
            return x + 1

        return [(step(pycnn.ones(1)).item(), scheduler.get_last_lr()) for _ in range(5)]

    both(scenario)


class Warming(optim.lr_scheduler.LRScheduler):
    def __init__(self, optimiser, settings):
        self.settings = settings
        super().__init__(optimiser)

    def get_lr(self):
        share = min(1, self.last_epoch / self.settings.warm_up)
        return [group["initial_lr"] * share for group in self.optimizer.param_groups]


def cosine(n, *, settings, drops):
    factor = math.cos(n / 20) + np.cos(settings.epoch)
    factor *= 0.5 ** sum(n >= drop for drop in drops)
    return float(max(factor, 0.01))


@pytest.mark.parametrize("subclass", [False, True])
def test_a_schedule_that_only_works_out_a_rate_is_replayed(subclass):
    outside = Box(0)

    def scenario(wrap):
        w, settings = leaf([1], "cpu"), SimpleNamespace(warm_up=4, epoch=0, gain=2)
        optimiser, seen = optim.SGD([w], 0.1), []
        formula = functools.partial(cosine, settings=settings, drops=[3, 5])
        scheduler = (
            Warming(optimiser, settings)
            if subclass
            else optim.lr_scheduler.LambdaLR(optimiser, lambda n: formula(n) / (1 + outside.value))
        )

        @wrap
        def step():
            (w * w * settings.gain).sum().backward()
            optimiser.step()
            scheduler.step()
            optimiser.zero_grad()

        for outside.value in range(7):
            step()
            seen.append((round(w.item(), 5), scheduler.get_last_lr()))
        outside.value = 0
        return seen

    assert both(scenario).traces <= 3
