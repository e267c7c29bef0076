"""The instructions that the simulator knows. Importing a module registers its builders."""

from pycnn.sim.instructions import (  # noqa: F401
    atomic,
    bitwise,
    compare,
    control,
    convert,
    copy_async,
    floating,
    integer,
    load_store,
    mbarrier,
    mma,
    move,
    synchronise,
    tma,
    warp,
    wgmma,
)
