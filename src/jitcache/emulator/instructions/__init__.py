"""PTX instructions, one family to a module. Importing a module registers its builders."""

from jitcache.emulator.instructions import (  # noqa: F401
    atomic,
    barrier,
    bitwise,
    compare,
    control,
    convert,
    floating,
    integer,
    memory,
    move,
    warp,
)
