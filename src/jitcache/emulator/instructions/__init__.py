"""PTX instructions, one family to a module. Importing a module registers its builders."""

from jitcache.emulator.instructions import (  # noqa: F401
    async_copy,
    atomic,
    barrier,
    bitwise,
    cluster,
    compare,
    control,
    convert,
    floating,
    integer,
    matrix,
    mbarrier,
    memory,
    move,
    warp,
    wmma,
)
