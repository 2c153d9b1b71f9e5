"""A loaded module: its variables, and kernels that can be launched."""

import ctypes
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from jitcache.compiler.cubin import KernelInfo
from jitcache.driver_api import DEFAULT_SHARED_BYTES, MAX_THREADS
from jitcache.emulator import limits, ptx, scheduler
from jitcache.emulator.batch import Launch
from jitcache.emulator.faults import UnsupportedError
from jitcache.emulator.geometry import Geometry
from jitcache.emulator.global_memory import Extent, GlobalMemory
from jitcache.emulator.host import allocate
from jitcache.emulator.profile import Profile
from jitcache.emulator.shared_memory import SharedLayout
from jitcache.emulator.values import WARP, literal


class Module:
    def __init__(self, code: ptx.Module, cubin: bytes | None) -> None:
        self.code = code
        self.cubin = cubin
        # Off for prebuilt libraries, whose races are not ours to report. Unwritten memory then reads as poison.
        self.watches_shared_memory = True
        self._shared: dict[str, list[ptx.Variable]] = {}

    @cached_property
    def extents(self) -> dict[ptx.Variable, Extent]:
        """The global and constant variables, which keep their values from launch to launch."""
        extents = {
            each: allocate(each.size, f"the variable {each.name}", fill=0)._replace(writable=each.space == "global")
            for each in self.code.variables
            if each.space != "shared"
        }
        addresses = {variable.name: extent.start for variable, extent in extents.items()}
        for variable, extent in extents.items():
            data = b"".join(_initial(item, variable.type, addresses) for item in variable.initial)
            ctypes.memmove(extent.start, data, min(len(data), variable.size))
        return extents

    def shared_variables(self, kernel: str) -> list[ptx.Variable]:
        """The shared variables of one kernel. The others' take no room in its blocks."""
        if kernel not in self._shared:
            declared = [each for each in self.code.variables if each.space == "shared"]
            named = ptx.named_by(self.code.kernels[kernel]) if len(self.code.kernels) > 1 else set(declared)
            self._shared[kernel] = [each for each in declared if each in named]
        return self._shared[kernel]

    def info_from_ptx(self, name: str) -> KernelInfo | None:
        if name not in self.code.kernels:
            return None
        offsets, _ = ptx.lay_out(self.code.kernels[name].params)
        shared = sum(each.size for each in self.shared_variables(name))
        return KernelInfo(tuple((offset, each.size) for each, offset in offsets.items()), 0, shared, 0, None)


def _initial(item: str, kind: str, addresses: dict[str, int]) -> bytes:
    """A number, the address of a variable, or one byte of such an address, as in `0xFF00(generic(x)+4)`."""
    match = re.fullmatch(r"(?:(0x[0-9A-Fa-f]+)\()?(?:generic\()?([A-Za-z_$][\w$]*)\)?(?:\+(\d+))?\)?", item)
    if not match:
        return literal(item, kind).tobytes()
    if match[2] not in addresses:
        raise UnsupportedError(f"the address of {match[2]} in a variable's initial value")
    address = addresses[match[2]] + int(match[3] or 0)
    if match[1]:
        return bytes([address >> int(match[1], 16).bit_length() - 8 & 0xFF])
    return address.to_bytes(8, "little")


@dataclass(eq=False)
class Kernel:
    name: str
    module: Module
    info: KernelInfo
    context: int
    sm: int
    opted_in_bytes: int | None = None
    allows_large_clusters: bool = False

    @property
    def code(self) -> ptx.Function:
        return self.module.code.kernels[self.name]

    @property
    def max_dynamic_bytes(self) -> int:
        return DEFAULT_SHARED_BYTES - self.info.shared_bytes if self.opted_in_bytes is None else self.opted_in_bytes

    @property
    def max_threads(self) -> int:
        return min(self.info.max_threads or MAX_THREADS, limits.warps_by_registers(self.info.registers) * WARP)

    def occupancy(self, threads: int, dynamic_bytes: int) -> int:
        """How many such blocks one multiprocessor holds: none, if they cannot be launched."""
        if threads > self.max_threads or dynamic_bytes > self.max_dynamic_bytes:
            return 0
        return limits.resident_blocks(self.sm, threads, self.info.registers, self.info.shared_bytes + dynamic_bytes)

    def run(
        self,
        geometry: Geometry,
        arguments: list[bytes],
        extents: Iterable[Extent],
        seed: int,
        profile: Profile | None,
    ) -> int:
        """Returns the number of instructions that its warps executed."""
        code = self.code
        size = max((offset + size for offset, size in self.info.parameters), default=0)
        parameters = allocate(ptx.round_up(size, 16), "the kernel's parameters")._replace(writable=False)
        addresses = {variable: extent.start for variable, extent in self.module.extents.items()}
        for variable, (offset, _), data in zip(code.params, self.info.parameters, arguments, strict=True):
            addresses[variable] = parameters.start + offset
            ctypes.memmove(addresses[variable], data, len(data))
        layout = SharedLayout(
            self.module.shared_variables(self.name), geometry.shared_bytes, self.module.watches_shared_memory
        )
        workspace = allocate(8, "the grid's barrier", fill=0) if geometry.cooperative else None
        memory = GlobalMemory([*extents, parameters, *self.module.extents.values()], geometry, profile, workspace)
        launch = Launch(code, self.sm, geometry, addresses | layout.addresses, memory, layout, profile)
        return scheduler.run(launch, seed)
