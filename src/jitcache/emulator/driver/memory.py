"""The driver's functions that allocate and copy memory."""

import ctypes

from jitcache.driver_api import Error, PointerAttribute
from jitcache.emulator import host
from jitcache.emulator.driver.state import DriverState, Out, require


class MemoryCalls(DriverState):
    def cuPointerGetAttribute(self, data: int, attribute: int, address: int) -> None:
        device = self.machine.device_of(address) if host.is_readable(address) else None
        require(attribute == PointerAttribute.DEVICE_ORDINAL and device is not None, Error.INVALID_VALUE)
        ctypes.c_int.from_address(data).value = device or 0

    def cuMemAlloc_v2(self, address: Out, size: int) -> None:
        require(size, Error.INVALID_VALUE)
        self._forbid_during_capture()
        extent = host.allocate(size, "an allocation")
        self.machine.placements.add(extent, self._device())
        address[0] = extent.start

    def cuMemFree_v2(self, address: int) -> None:
        self._forbid_during_capture()
        require(self.machine.placements.remove(address), Error.INVALID_VALUE)

    def cuMemcpyHtoD_v2(self, destination: int, source: int, size: int) -> None:
        self.cuMemcpyHtoDAsync_v2(destination, source, size, None)

    def cuMemcpyDtoH_v2(self, destination: int, source: int, size: int) -> None:
        self.cuMemcpyDtoHAsync_v2(destination, source, size, None)

    def cuMemcpyHtoDAsync_v2(self, destination: int, source: int, size: int, stream: int | None) -> None:
        self._check_device_memory(destination, size, writing=True)
        self._copy(destination, source, size, stream)

    def cuMemcpyDtoHAsync_v2(self, destination: int, source: int, size: int, stream: int | None) -> None:
        self._check_device_memory(source, size, writing=False)
        self._copy(destination, source, size, stream)

    def cuMemcpyDtoDAsync_v2(self, destination: int, source: int, size: int, stream: int | None) -> None:
        self._check_device_memory(destination, size, writing=True)
        self._check_device_memory(source, size, writing=False)
        self._copy(destination, source, size, stream)

    def _copy(self, destination: int, source: int, size: int, stream: int | None) -> None:
        """A captured copy holds addresses, not bytes: each replay reads its source anew."""
        require(not size or (destination and source), Error.INVALID_VALUE)
        self._enqueue(self._stream(stream), lambda: ctypes.memmove(destination, source, size))

    def _check_device_memory(self, address: int, size: int, writing: bool) -> None:
        if not size:
            return
        device, machine = self._device(), self.machine
        # A registered array may have died since its launch, and another have taken its address.
        registered = [extent for extent, owner in machine.thread.extents if owner() is not None]
        holders = [each for each in (*machine.placements.on(device), *registered) if each.start <= address < each.end]
        if holders:
            allowed = [each for each in holders if not writing or each.writable or each.start in self._constants]
            require(any(address + size <= each.end for each in allowed), Error.INVALID_VALUE)
        else:
            is_mapped = host.is_readable(address) and host.is_readable(address + size - 1)
            require(is_mapped and machine.device_of(address) == device, Error.INVALID_VALUE)
