"""Each thread's own stack."""

import numpy as np

from jitcache.emulator.access import POISON, UNWRITTEN, Access, Piece, cells_of, locate
from jitcache.emulator.ptx import round_up

FIRST_ADDRESS = 32  # so that a null pointer is out of bounds


class LocalMemory:
    def __init__(self, lanes: int) -> None:
        self.rows = np.zeros((lanes, 0), np.uint8)
        self._end = FIRST_ADDRESS

    def reserve(self, end: int) -> None:
        if end > self._end:
            self._end = end
            extra = round_up(end, 32) - self.rows.shape[1]
            self.rows = np.pad(self.rows, ((0, 0), (0, extra)), constant_values=POISON)

    def touch(self, access: Access) -> list[Piece]:
        locate(access, np.array([FIRST_ADDRESS]), np.array([self._end]), lambda _: "the thread's stack")
        if access.undefined is not None and access.undefined.max() >= UNWRITTEN:  # marks are not followed through here
            access.refuse_undefined()
        cells = cells_of(self.rows.reshape(-1), access.size)
        index = (access.lanes * self.rows.shape[1] + access.addresses) // access.size
        if access.data is not None:
            cells[index] = access.data
        return [Piece(slice(None), cells, index)]
