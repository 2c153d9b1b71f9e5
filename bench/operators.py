"""The operators on a GPU, in every variant that can run there, against a device copy and torch's fastest kernel.

Each result is checked before it is timed, both as `warmup --tune` does it. A time is that of one graph replay
between two events, from a cold L2.
"""

import argparse
import contextlib
import sys
import traceback
from collections.abc import Callable

import cases
import harness
from support import variants

from jitcache import counters
from jitcache.aot.tune.cases import Case, Measure, opened
from jitcache.aot.tune.rivals import Rivals
from jitcache.artifacts.tunings import COPY
from jitcache.runtime import devices

ROUNDS = 25
TARGETS = {
    "elementwise": "90% of a copy at the large sizes",
    "attention": "1x in prefill, and over 1x in decode",
    "experts": "over 1x up to 64 tokens, and 80% of a copy at decode sizes",
    "linear": "2.5x at one token, and 0.7x at 2,048",
    "delta_rule": "none is set",
}


def our_timers(case: Case, timed: bool) -> dict[str, Measure]:
    """Check the variants that the operator selects, and then each alternative, and prepare to time them."""

    def require(label: str, fault: str | None) -> None:
        assert not fault, f"{case.name} is wrong with {label}: it has {fault}."

    ways = {"selected": contextlib.nullcontext()}
    ways |= {variants.describe(each): variants.forcing(each) for each in variants.alternatives(case.call)}
    timers = {}
    for label, way in ways.items():
        with way:
            require(label, case.fault_of(case.call))
            if timed:
                slow_launches = counters.value("python_launches")
                timers[label], latest_fault = case.measure(case.call)
                timers[label]()
                assert counters.value("python_launches") == slow_launches, "the C launcher declined"
                require(f"{label}, replayed", latest_fault())
    return timers


def run(case: Case, rivals: Callable[..., Rivals], rounds: int) -> None:
    ours, baselines = our_timers(case, timed=True), case.baselines(rivals)
    for name, why in case.lacking.items():
        print(f"SKIPPED {name} for {case.name}: {why}", flush=True)
    times = harness.interleaved(ours | baselines, rounds)
    fastest = min(baselines.keys() - {COPY}, key=times.get, default=None)
    for label in ours:
        against = f"{times[fastest] / times[label]:.2f}x {fastest}" if fastest else ""
        share = f"{100 * times[COPY] / times[label]:.0f}%" if COPY in times else ""
        harness.row([case.name, label, f"{times[label]:.1f}", against, share])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=list(TARGETS))
    parser.add_argument("--small", action="store_true", help="tiny sizes, for an emulator or a sanitizer")
    parser.add_argument("--check", action="store_true", help="time nothing; this also works with JITCACHE_EMULATE")
    parser.add_argument("--without", metavar="SIZE", help="leave out the cases that have this, such as FP8")
    options, failed = parser.parse_args(), False
    with opened(devices.host().device()) as bench:
        for part in options.parts:
            if not options.check:
                harness.header(
                    [f"Target: {TARGETS[part]}", "Variant", "µs", "Speed against torch", "Of a copy's speed"]
                )
            for rivals, *sizes in cases.PARTS[part](options.small):
                if options.without in map(str, sizes):
                    continue
                try:
                    case = Case(bench, rivals.__name__, "float16", sizes, precise="float64")
                    if options.check:
                        our_timers(case, timed=False)
                        print(f"PASSED {case.name}", flush=True)
                    else:
                        run(case, rivals, 1 if options.small else ROUNDS)
                except Exception:
                    traceback.print_exc()
                    failed = True
                bench.release()
    sys.exit(failed)


if __name__ == "__main__":
    main()
