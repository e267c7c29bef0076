import pytest

pytest.importorskip("cuda.bindings", reason="the simulator's tests need NVRTC")
