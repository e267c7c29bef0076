"""Compilation and its disk cache."""

import subprocess
import sys
import threading
from unittest.mock import Mock

import pytest

from pycnn.backends.cuda import cache, compiler
from pycnn.backends.cuda.launch import Kernel

DRAW = Kernel("random.cu", "draw<1, float, float, 4>")


@pytest.fixture
def compile_afresh(monkeypatch, tmp_path):
    """Compiles as a new process would, with its own cache. `.runs` counts NVRTC's work."""
    monkeypatch.setenv("PYCNN_CACHE_DIR", str(tmp_path / "cache"))
    run_nvrtc = compiler.run_nvrtc

    def counted(*args):
        afresh.runs += 1
        return run_nvrtc(*args)

    def afresh(target="sm_80", cubin=False):
        return compiler.compile_kernel.__wrapped__(DRAW, target, cubin=cubin)

    afresh.runs = 0
    monkeypatch.setattr(compiler, "run_nvrtc", counted)
    return afresh


def test_a_second_process_reads_the_cache(compile_afresh):
    first = compile_afresh(cubin=True)
    assert compile_afresh(cubin=True) == first and compile_afresh.runs == 1
    assert first.cubin.startswith(b"\x7fELF") and first.registers > 0
    assert "STG.E.64" in compiler.sass(first)


def test_the_drivers_own_cache_is_bypassed(compile_afresh, monkeypatch):
    compile_program = Mock(wraps=compiler.nvrtc.nvrtcCompileProgram)
    monkeypatch.setattr(compiler.nvrtc, "nvrtcCompileProgram", compile_program)
    compile_afresh()
    assert (b"--no-cache" in compile_program.call_args.args[2]) == (compiler.version() >= (12, 9))


def test_ctrl_c_drops_the_kernels_that_are_still_queued(monkeypatch):
    released, started = threading.Event(), []

    class OneThread(compiler.ThreadPoolExecutor):
        def shutdown(self, **options):
            super().shutdown(wait=False, **options)
            released.set()
            super().shutdown()

    def compile_kernel(kernel, *args, **options):
        started.append(kernel)
        released.wait()

    monkeypatch.setattr(compiler, "ThreadPoolExecutor", lambda: OneThread(1))
    monkeypatch.setattr(compiler, "compile_kernel", compile_kernel)
    monkeypatch.setattr(compiler, "wait", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        compiler.compile_all(range(9), "sm_80", cubin=False)
    assert len(started) <= 1


def test_ptx_alone_skips_the_assembler_and_names_source_lines(compile_afresh):
    compiled = compile_afresh()
    assert not compiled.cubin and "ptxas" not in compiled.log
    assert 'common/random.h"' in compiled.ptx


def test_the_key_covers_headers_target_output_and_compiler(edit_source, monkeypatch):
    def key(target="sm_80", cubin=False):
        return compiler.key_of.__wrapped__(DRAW, target, cubin)

    keys = [key(), key("sm_86"), key(cubin=True)]
    edit_source("common/loss.h", "#pragma once", "#pragma once\n")
    assert key() == keys[0]  # that header is not included
    edit_source("common/random.h", "#pragma once", "#pragma once\n")
    keys.append(key())
    monkeypatch.setattr(compiler, "version", lambda: (99, 0))
    assert len({*keys, key()}) == 5


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:],
    ],
    ids=["empty", "cut_off", "one_bit"],
)
def test_a_damaged_entry_is_replaced(compile_afresh, damage):
    first = compile_afresh()
    entry = cache.path_of("kernels", first.key)
    entry.write_bytes(damage(entry.read_bytes()))
    assert compile_afresh().entry == compile_afresh().entry == first.entry
    assert compile_afresh.runs == 2


def test_a_cache_that_cannot_be_written_only_costs_time(compile_afresh):
    cache.folder().write_text("a file, where a folder should be")
    assert compile_afresh().entry == compile_afresh().entry and compile_afresh.runs == 2


HAMMER = """
import sys
from pycnn.backends.cuda import cache
for _ in range(60):
    cache.store("test", "key", sys.argv[1] * 100_000)
    assert cache.load("test", "key") in ("a" * 100_000, "b" * 100_000)
"""


def test_two_processes_never_see_half_an_entry(monkeypatch, tmp_path):
    monkeypatch.setenv("PYCNN_CACHE_DIR", str(tmp_path))
    writers = [subprocess.Popen([sys.executable, "-c", HAMMER, letter]) for letter in "ab"]
    assert [writer.wait() for writer in writers] == [0, 0]
    assert len(list((tmp_path / "test").iterdir())) == 1


def test_an_error_names_the_kernel_and_the_line(compile_afresh, edit_source):
    edit_source("cuda/random.cu", "count + kCount;", "count + one;")
    with pytest.raises(compiler.CompileError, match=r"(?s)draw<1, .*random.cu\(\d+\).*\"one\""):
        compile_afresh()
