"""Strided views for property tests, and a check that nothing around them is written."""

import numpy as np
import torch
from hypothesis import strategies as st

from support.numerics import normal


class Views:
    """Each is a slice of a larger array, with its leading dimensions in any order."""

    def __init__(self, device, data, dtype):
        self.device, self.draw, self.dtype = device, data.draw, dtype
        self.margins = data.draw(st.sampled_from([[0, 8], [0, 0, 1, 8]]))  # so that all are aligned often enough
        self.made = []

    def __call__(self, *shape, dtype=None):
        order = [*self.draw(st.permutations(range(len(shape) - 1))), len(shape) - 1]
        margins = [self.draw(st.sampled_from(self.margins if axis == order[-1] else [0, 1])) for axis in order]
        sizes = [shape[axis] + margin for axis, margin in zip(order, margins, strict=True)]
        whole = self.device.put(normal(*sizes, dtype=dtype or self.dtype, seed=len(self.made)))
        view = whole[tuple(slice(margin, None) for margin in margins)].permute(*np.argsort(order).tolist())
        self.made.append((whole, whole.clone(), view, view.clone()))
        return view

    def assert_only_written(self, *written):
        for whole, before, view, old in self.made:
            if any(view is each for each in written):
                view.copy_(old)
            assert torch.equal(whole, before)


def leading_shapes():
    return st.lists(st.integers(1, 4), max_size=3)
