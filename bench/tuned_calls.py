"""The host's time for a call of `quantized_linear` with and without a stored winner, over a driver that does nothing.

That driver has no clock, so the winner is made up: it is another variant than the guess, with as many launches.
"""

import contextlib
import functools
import itertools
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import harness
import torch
from support import as_a_new_process, standin

import jitcache
from jitcache import counters, ops
from jitcache.artifacts import stores, tunings
from jitcache.ops.framework import winners
from jitcache.ops.framework.plan import Decision
from jitcache.runtime import devices, launcher

N, TOKENS, ROUNDS, CALLS = 256, 8, 101, 200
NOISE = 1.05  # two paths that run the same code are within this of each other


class Layer:
    def __init__(self, k: int) -> None:
        packed, scales = torch.zeros(N, k // 8, dtype=torch.int32), torch.ones(N, 1).half()
        self.weight = jitcache.quantized_weight("compressed-tensors", weight_packed=packed, weight_scale=scales)
        self.input = torch.zeros(TOKENS, k).half()
        self.strides = itertools.count(k + 8, 8)

    def call(self) -> None:
        ops.quantized_linear(self.input, self.weight)

    def kernels(self) -> tuple[object, ...]:
        with launcher.hooked((events := []).append):
            self.call()
        return events[0].kernels

    def tune(self) -> None:
        found: list[Decision] = []
        with winners.overridden(found.append):
            self.call()
        (decision,) = found
        winner = next(each for each in reversed(decision.eligible()) if each != decision.guess)
        labels, kernels = (decision.guess.label, winner.label), winners.sources_digest([decision.guess, winner])
        buckets = [
            tunings.Bucket({"tokens": 1 << each}, *labels, 1.0, 1, kernels, "", 2.0, 1.0, {}, {}, {})
            for each in range(12)
        ]
        problem = winners.problem_of(decision, devices.host().device())
        stores.current().publish(tunings.plan_entry(problem, dict(decision.settings), buckets, time.time()))

    def replayed(self) -> float:
        self.call()
        before = counters.value("python_launches")
        microseconds = timed([self.call] * CALLS)
        assert counters.value("python_launches") == before, "the C launcher declined"
        return microseconds

    def planned(self) -> float:
        """A stride that was never seen has the call planned anew, as a new number of tokens would."""
        self.call()
        inputs = [torch.empty_strided(self.input.shape, (next(self.strides), 1), dtype=torch.half) for _ in range(10)]
        return timed([functools.partial(ops.quantized_linear, each, self.weight) for each in inputs])

    def first(self, looks: bool = True) -> float:
        """A shape's first call in a process whose kernels are already loaded."""
        as_a_new_process()
        jitcache.configure()  # which drops the plans, and what was looked up
        stores.current()
        with contextlib.nullcontext() if looks else winners.overridden(lambda decision: None):
            return timed([self.call])


def timed(calls: list[Callable[[], object]]) -> float:
    started = time.thread_time()
    for call in calls:
        call()
    return 1e6 * (time.thread_time() - started) / len(calls)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        jitcache.configure(dir=folder)
        standin.use_host_memory(str(standin.build(Path(folder), "libstandin.so") / "libstandin.so"))
        layers = {"untuned": Layer(64), "tuned": Layer(128)}  # too short to be split
        layers["tuned"].tune()
        guessed, followed = (each.kernels() for each in layers.values())
        assert guessed != followed, "the winner is not followed"
        assert len(guessed) == len(followed), "tuning would not let this variant win"
        times = {
            path.__name__: harness.interleaved(
                {name: functools.partial(path, each) for name, each in layers.items()}, ROUNDS
            )
            for path in (Layer.replayed, Layer.planned)
        }
        firsts = {name: each.first for name, each in layers.items()}
        times["first"] = harness.interleaved(firsts | {"blind": lambda: layers["untuned"].first(looks=False)}, ROUNDS)
    rows = [
        [name, *(f"{each[it]:.1f}" for it in layers), f"{each['tuned'] / each['untuned']:.2f}x"]
        for name, each in times.items()
    ]
    harness.table(["Call", "Untuned, µs", "Tuned, µs", "Ratio"], rows)
    print(f"Looking in vain adds {times['first']['untuned'] - times['first']['blind']:.0f} µs to a shape's first call.")
    ratio = times["replayed"]["tuned"] / times["replayed"]["untuned"]
    sys.exit(not harness.at_most("a tuned call against an untuned one, with 5% for noise", ratio, NOISE))


if __name__ == "__main__":
    main()
