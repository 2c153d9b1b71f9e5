"""The operators on a GPU, in every variant that can run there, against a device copy and torch's fastest kernel.

Each result is checked before it is timed. A time is that of one graph replay between two events, from a cold L2.
"""

import argparse
import contextlib
import functools
import sys
import traceback
from collections.abc import Callable

import cases
import harness
import torch
from cases import Case
from support import references, variants

from jitcache import counters

ROUNDS = 25
TARGETS = {
    "elementwise": "90% of a copy at the large sizes",
    "attention": "1x in prefill, and over 1x in decode",
    "experts": "over 1x up to 64 tokens, and 80% of a copy at decode sizes",
    "linear": "2.5x at one token, and 0.7x at 2,048",
}


class Bench:
    def __init__(self, case: Case) -> None:
        self.case = case
        self.originals = [each.clone() for each in case.overwritten]

    def restore(self) -> None:
        for tensor, original in zip(self.case.overwritten, self.originals, strict=True):
            tensor.copy_(original)

    def check(self, label: str, result: torch.Tensor) -> None:
        error = min(references.relative_error(result, each) for each in self.case.expected)
        if not error < 0.005:
            raise AssertionError(f"{self.case.name} is wrong with {label}: its relative error is {error:.3g}.")
        result.fill_(torch.nan)  # the next variant may be given the same memory
        self.restore()

    def our_timers(self, timed: bool) -> dict[str, Callable[[], float]]:
        """Of the variants that the operator selects, and then of each alternative."""
        ways = {"selected": contextlib.nullcontext()}
        ways |= {variants.describe(each): variants.forcing(each) for each in variants.alternatives(self.case.ours)}
        self.restore()
        timers = {}
        for label, way in ways.items():
            with way:
                self.check(label, self.case.ours())
                if timed:
                    slow_launches = counters.value("python_launches")
                    timers[label], result = self.timer(self.case.ours)
                    assert counters.value("python_launches") == slow_launches, "the C launcher declined"
                    timers[label]()
                    self.check(f"{label}, replayed", result)
        return timers

    def peer_timers(self) -> dict[str, Callable[[], float]]:
        timers = {}
        for name, peer in self.case.peers.items():
            try:
                peer()
            except RuntimeError as error:  # torch has no such kernel for this GPU or this shape
                print(f"SKIPPED {name} for {self.case.name}: {str(error).splitlines()[0]}", flush=True)
            else:
                timers[name], _ = self.timer(peer)
        return timers

    def timer(self, work: Callable[[], object]) -> tuple[Callable[[], float], object]:
        """What gives the microseconds of one run, and where that leaves its result."""
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = work()
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

        def measure(keep_alive: object = (work, result)) -> float:
            self.restore()
            # A read leaves no dirty lines to write back, and keeps the GPU busy while the host queues the rest.
            larger_than_l2().sum()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            return 1000 * start.elapsed_time(end)

        return measure, result

    def run(self) -> None:
        ours, peers = self.our_timers(timed=True), self.peer_timers()
        timers = ours | peers
        if self.case.least_bytes:
            arrays = [torch.randn(self.case.least_bytes // 4, device="cuda").half() for _ in range(2)]
            timers["copy"], _ = self.timer(functools.partial(torch.Tensor.copy_, *arrays))
        times = harness.interleaved(timers, ROUNDS)
        fastest = min(peers, key=times.get, default=None)
        for label in ours:
            against = f"{times[fastest] / times[label]:.2f}x {fastest}" if fastest else ""
            share = f"{100 * times['copy'] / times[label]:.0f}%" if "copy" in times else ""
            harness.row([self.case.name, label, f"{times[label]:.1f}", against, share])


@functools.cache
def larger_than_l2() -> torch.Tensor:
    return torch.ones(torch.cuda.get_device_properties().L2_cache_size, device="cuda")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=list(TARGETS))
    parser.add_argument("--small", action="store_true", help="tiny sizes, for an emulator or a sanitizer")
    parser.add_argument("--check", action="store_true", help="time nothing; this also works with JITCACHE_EMULATE")
    options, failed = parser.parse_args(), False
    torch.manual_seed(0)
    for part in options.parts:
        if not options.check:
            harness.header([f"Target: {TARGETS[part]}", "Variant", "µs", "Speed against torch", "Of a copy's speed"])
        for make in cases.of(part, options.small):
            try:
                bench = Bench(make())
                if options.check:
                    bench.our_timers(timed=False)
                    print(f"PASSED {bench.case.name}", flush=True)
                else:
                    bench.run()
            except Exception:
                traceback.print_exc()
                failed = True
    sys.exit(failed)


if __name__ == "__main__":
    main()
