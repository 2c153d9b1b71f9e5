"""Shared libraries with the fatbin headers that nvcc would give them. Their payloads are empty."""

import struct
import subprocess

from jitcache.compiler.target import Target


def container(described, cuda=12, ptx=None):
    """One translation unit, from words such as "80 90a ptx90"."""
    entries = b""
    for word in described.split():
        target, is_ptx = Target.parse(word.removeprefix("ptx")), word.startswith("ptx")
        minor, major = ((7, 8) if cuda == 12 else (0, 9)) if is_ptx else (7 + (cuda == 13 or target.sm >= 100), 1)
        if is_ptx and ptx:
            major, minor = ptx
        flags = {"": 0, "a": 0x100000, "f": 0x200000}[target.suffix]
        entries += struct.pack("<H2xIQ8xHHI8xQ16x", 1 if is_ptx else 2, 64, 8, minor, major, target.sm, flags) + bytes(
            8
        )
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(entries)) + entries


def library(path, *units, cuda=12):
    data = ",".join(map(str, b"".join(container(unit, cuda) for unit in units)))
    source = (
        f'__attribute__((section(".nv_fatbin"), used)) const unsigned char fatbin[] = {{{data}}};'
        if units
        else "int x;"
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", path], input=source, text=True, check=True)
    return path


def windows_library(*units):
    """The bytes of a PE file with one section."""
    fatbin = b"".join(map(container, units))
    header = b"MZ\x90\0".ljust(0x3C, b"\0") + struct.pack("<I4s2xH12xH2x", 0x40, b"PE\0\0", 1, 0)
    return (header + struct.pack("<8s8xII16x", b".nv_fatb", len(fatbin), 512)).ljust(512, b"\0") + fatbin
