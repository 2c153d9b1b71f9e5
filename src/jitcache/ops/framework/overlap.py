"""Whether an operator would write over one of its other arguments."""

from collections.abc import Mapping, Sequence

from jitcache.runtime.arrays import Array


def find(arrays: Mapping[str, Array], written: Sequence[str], in_place: tuple[str, str] | None) -> str | None:
    """Describe an overlap, if there is one. The pair `in_place` may be one view, and any two slices may interleave."""
    spans = {name: array.span for name, array in arrays.items() if array.size}
    for name in reversed(written):  # so that of two outputs, the later is said to overlap the earlier
        if name not in spans:
            continue
        start, stop = spans[name].start, spans[name].stop
        for other, span in spans.items():
            if span.stop <= start or stop <= span.start or other == name:
                continue
            first, second = arrays[name], arrays[other]
            may_be_same = (name, other) == in_place
            same = (first.address, first.shape, first.strides) == (second.address, second.shape, second.strides)
            if not (same and may_be_same) and not _interleaved(first, second):
                return f"{name} overlaps {other}" + (" without being the same view" if may_be_same else "")
    return None


def _interleaved(first: Array, second: Array) -> bool:
    """Whether there is a period, among their strides, within which each keeps to bytes that the other leaves alone."""
    first_steps, second_steps = _steps(first), _steps(second)
    for period in {step for step, _ in first_steps + second_steps if step}:
        first_length = first.itemsize + sum(step * (size - 1) for step, size in first_steps if step % period)
        second_length = second.itemsize + sum(step * (size - 1) for step, size in second_steps if step % period)
        distance = (second.span.start - first.span.start) % period
        if first_length <= distance <= period - second_length:
            return True
    return False


def _steps(array: Array) -> list[tuple[int, int]]:
    """The stride in bytes, and the size, of each dimension that has more than one element."""
    dimensions = zip(array.strides, array.shape, strict=True)
    return [(abs(stride) * array.itemsize, size) for stride, size in dimensions if size > 1]
