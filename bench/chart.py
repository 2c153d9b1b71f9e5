"""Draw docs/speed.svg from what startup.py and launch.py last measured."""

import json

import harness
from matplotlib import pyplot

LAUNCHERS = {
    "jitcache, CuPy arrays": "kernel, CuPy arrays",
    "CuPy": "CuPy RawKernel",
    "jitcache, tensors": "kernel, tensors",
    "Triton": "Triton JITFunction",
}


def main() -> None:
    startup, launch = (json.loads((harness.REPORTS / f"{name}.json").read_text()) for name in ("startup", "launch"))
    peers = ("jitcache", "cuda.core", "CuPy", "Triton")
    panels = {
        "Cold start (ms)": ({name: startup["cold"][name] for name in peers}, "{:,.0f}"),
        "Warm start (ms)": ({name: startup["warm"][name] for name in peers}, "{:,.0f}"),
        "Host time per launch (µs)": ({name: launch[key] for name, key in LAUNCHERS.items()}, "{:.1f}"),
    }
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "jitcache", "font.size": 9}
    figure, axes = pyplot.subplots(1, len(panels), figsize=(9, 1.8), layout="constrained")
    for axis, (title, (values, form)) in zip(axes, panels.items(), strict=True):
        bars = axis.barh(
            list(values), values.values(), color=["#2b7a3d" if "jitcache" in n else "#a9b0b8" for n in values]
        )
        axis.bar_label(bars, fmt=form, padding=3)
        axis.set(title=title, xticks=[], xlim=(0, 1.2 * max(values.values())), ylim=(len(peers) - 0.5, -0.5))
        axis.tick_params(left=False)
        axis.spines[:].set_visible(False)
    figure.savefig(harness.ROOT / "docs/speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
