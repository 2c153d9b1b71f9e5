"""Print the tables, and fail where a limit is broken: `python -m roofline.report [SECTION...] [SM...]`, in bench/."""

import sys
from collections.abc import Iterator, Sequence

from roofline import attention, delta_rule, experts, linear, steps
from roofline.model import GPUS

SECTIONS = {"linear": linear, "attention": attention, "experts": experts, "delta_rule": delta_rule, "steps": steps}


def report(sms: Sequence[int], sections: Sequence[str] = ()) -> Iterator[str]:
    """Print the tables for the GPUs of these SMs, and yield each limit that is broken."""
    for name in sections or SECTIONS:
        yield from SECTIONS[name].report([gpu for gpu in GPUS if gpu.sm in sms])


if __name__ == "__main__":
    sms = [int(each) for each in sys.argv[1:] if each.isdigit()] or [gpu.sm for gpu in GPUS]
    sys.exit("\n".join(report(sms, [each for each in sys.argv[1:] if not each.isdigit()])) or None)
