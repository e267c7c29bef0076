"""The Hopper kernels need every one of their waits, fences and arrivals."""

import pytest
from conv_support import simulator
from wgmma_support import FUSED, HOPPER

from pycnn import sim
from pycnn.backends.cuda.conv import wgmma
from pycnn.backends.cuda.conv.geometry import Box, ConvGeometry
from pycnn.backends.cuda.conv.wgmma_tiles import Tiling
from pycnn.check import verify
from pycnn.problems import ConvShape

# Each is the only statement of its kind, and the text that takes its place.
SYNCHRONISATION = {
    "init_fence": ("wgmma.cu", "fence_mbarrier_init();", ""),
    "init_barrier": ("wgmma.cu", "__syncthreads();", ""),
    "await_empty": ("ring.cuh", "await_phase(barriers.empty[stage], parity ^ 1);", ""),
    "announce": ("ring.cuh", "mbarrier_arrive_expect_tx(barriers.full[stage], kStageBytes);", ""),
    "await_full": ("ring.cuh", "await_phase(barriers.full[stage], parity);", ""),
    "wgmma_fence": ("wgmma.cu", "wgmma_fence();", ""),
    "commit": ("wgmma.cu", "wgmma_commit_group();", ""),
    "wait_for_last_step": ("wgmma.cu", "wgmma_wait_group<1>();", ""),
    "wait_for_all": ("wgmma.cu", "wgmma_wait_group<0>();", ""),
    "release_a": ("wgmma.cu", "rings.a.release(2);", ";"),
    "release_b": ("wgmma.cu", "rings.b.release(2);", ";"),
    "final_release_a": ("wgmma.cu", "rings.a.release(1);", ";"),
    "final_release_b": ("wgmma.cu", "rings.b.release(1);", ";"),
    "await_turn": ("wgmma.cu", "Warpgroup::await_turn();", ";"),
    "pass_turn": ("wgmma.cu", "Warpgroup::pass_turn();", ";"),
    "verdict": ("wgmma.cuh", "sync();\n    return", "return"),
    "store_awaited": ("wgmma_images.cuh", "await_stores();\n      Warpgroup", "Warpgroup"),
    "last_store_awaited": ("wgmma_images.cuh", "await_stores();\n      if", "if"),
    "results_read": ("wgmma_images.cuh", "Warpgroup::sync();  // the last", "//"),
    "results_whole": ("wgmma_images.cuh", "Warpgroup::sync();  // and these", "//"),
    "proxy_fence": ("wgmma_images.cuh", "fence_proxy_async();", ""),
    "results_finished": ("wgmma_images.cuh", "Warpgroup::sync();  // before TMA", "//"),
    "store_committed": ("wgmma_images.cuh", "cp_async_bulk_commit_group();", ""),
    "pivot_read": ("epilogue.cuh", "ThreadGroup::sync();  // before it is", "; //"),
    "tile_read": ("epilogue.cuh", "ThreadGroup::sync();  // the tile has been read", ""),
    "tallies_whole": ("epilogue.cuh", "ThreadGroup::sync();\n\n    const int col", "const int col"),
}


@pytest.mark.parametrize("dropped", [None, *SYNCHRONISATION])
def test_every_wait_fence_and_arrival_is_needed(dropped, edit_source):
    problem = FUSED["relu_then_statistics"](ConvShape.dense(150, 576, 16))
    geometry = ConvGeometry.of(problem, HOPPER._replace(sms=1)).boxed(Box(images=64))
    plan = wgmma.candidate(Tiling(geometry, 64, 64, halo=False)).plan
    if dropped is None:
        verify(simulator(HOPPER.name), problem, plan)
        return
    file, old, new = SYNCHRONISATION[dropped]
    edit_source(f"cuda/conv/{file}", old, new)
    with pytest.raises(sim.Fault) as fault:
        verify(simulator(HOPPER.name), problem, plan)
    assert "unsupported" not in str(fault.value)
