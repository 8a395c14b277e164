"""The `triton` backend: no block calls a library, and what is recorded replays to the same bits."""

import itertools
import re
from unittest import mock

import pytest
import torch

from compile.backends import gpu, recording, triton, tuning
from compile.backends.kernels import gemv, linear, overlap, paged
from compile.backends.lowering import record_blocks
from compile.config.overrides import read_settings
from compile.graph.blocks import empty, spec_of
from compile.planner import make_plan
from runtime.device import driver
from runtime.device.backends import inductor as inductor_loader
from runtime.device.backends import triton as loader
from runtime.device.torch_device import TorchDevice
from runtime.package.manifest import Call
from tests.support import tiny
from tests.support.gpu import pretend_orin, require_backends, skip_autotuning

LIBRARY_CALLS = (
    "aten.linear",
    "aten.mm",
    "aten.bmm",
    "aten.matmul",
    "addmm",
    "scaled_",
    "stillframe.draw",
    "attend_paged",
)


def blocks_of(geometry, folder, *keys):
    checkpoint = tiny.write_checkpoint(geometry, folder / "checkpoint")
    settings = read_settings([f"model.source={checkpoint}", *tiny.DEFAULTS, "dtype=float16", *keys])
    return record_blocks(make_plan(settings, checkpoint, folder).blueprint)


@pytest.mark.parametrize(
    ("geometry", "keys", "prefix"),
    [
        (tiny.QWEN, (), ""),
        (tiny.SMOLVLM, (), "vision"),
        (tiny.TEXT, (*tiny.CHAT, "shapes.batch=20", "quantize=int8"), ""),
        pytest.param(tiny.QWEN, ("tensor_parallel=2", "shapes.cameras=1"), "text", marks=pytest.mark.slow),
        pytest.param(tiny.QWEN, (*tiny.CHAT, "tensor_parallel=2"), "text", marks=pytest.mark.slow),
    ],
    ids=["score", "smolvlm", "quantized chat", "split score", "split chat"],
)
def test_no_block_calls_a_library(tmp_path, monkeypatch, geometry, keys, prefix):
    pretend_orin(monkeypatch)
    skip_autotuning(monkeypatch, 0)
    for name, block in blocks_of(geometry, tmp_path, *keys).items():
        if name.startswith(prefix):
            graph = block.export("cpu", gpu.GpuOperators(block, libraries=False)).graph
            assert not [node for node in graph.nodes if any(call in str(node.target) for call in LIBRARY_CALLS)], name


def test_a_matrix_that_a_block_takes_twice_is_tuned_for_its_many_rows(tmp_path, monkeypatch):
    """The last layer's keys are for every token, and its queries for 64."""
    timed = {}
    pretend_orin(monkeypatch)
    skip_autotuning(monkeypatch, -1)
    rank = tuning.rank
    monkeypatch.setattr(
        tuning,
        "rank",
        lambda kernels, found: timed.update({found[0].matrix.weight.shape: found}) or rank(kernels, found),
    )
    block = blocks_of(tiny.TEXT, tmp_path, "quantize=int8")["text_finish-2"]
    gpu.GpuOperators(block, libraries=False)
    assert len(timed[block.owner.layers[-1].qkv.codes.shape][0].x) == block.rows > 64


def launch_of(*values):
    return loader.Launch("kernel", (1, 1, 1), (32, 1, 1), 0, [(loader.SCALAR, value) for value in values], {})


def test_addresses_become_offsets_and_buffers_share_scratch_memory_only_in_turn():
    x, out, *buffers = (torch.empty(1024, dtype=torch.uint8) for _ in range(5))
    chain = [x, *buffers, out]
    launches = [launch_of(a.data_ptr(), b.data_ptr() + 16, 7, 2**64 - 1) for a, b in itertools.pairwise(chain)]
    with mock.patch.object(recording, "_LOWEST_ADDRESS", 1024):  # A CPU's heap may lie low.
        bucket = recording.relocate(launches, [x], [out], [*buffers, out])
    assert [launch.arguments[:2] for launch in bucket.launches] == [
        [(0, 0), (2, 16)], [(2, 0), (2, 1040)], [(2, 1024), (2, 16)], [(2, 0), (1, 16)],
    ]  # fmt: skip
    assert bucket.scratch_bytes == 2048 and bucket.launches[0].arguments[2:] == [(-1, 7), (-1, 2**64 - 1)]


def test_what_could_not_be_replayed_is_refused():
    x, out = torch.empty(8), torch.empty(8)
    with pytest.raises(RuntimeError, match="such as a constant"):
        recording.relocate([launch_of(2**60)], [x], [out], [])
    for output in (x, out[:4]):
        with pytest.raises(RuntimeError, match="is an input, or a view"):
            recording.relocate([], [x], [output], [])


@pytest.mark.gpu
def test_a_block_replays_to_the_bits_of_its_compiled_form_at_every_size(tmp_path, monkeypatch):
    require_backends("triton")
    blocks, compiled = blocks_of(tiny.QWEN, tmp_path), []
    block, load = blocks["vision_block"], inductor_loader.load
    monkeypatch.setattr(inductor_loader, "load", lambda *given: compiled.append(load(*given)) or compiled[0])
    triton.lower(block, "cuda", tmp_path / "block.zip")
    device, kernel = TorchDevice("cuda"), loader.load(tmp_path / "block.zip", "cuda")
    for specs in block.uses[::-1]:
        inputs = [
            x.normal_(std=0.3) if x.is_floating_point() else x.fill_(99) for x in (empty(s, "cuda") for s in specs)
        ]
        (expected,) = compiled[0](list(inputs))
        (found,) = device.call(Call("", (), ()), kernel, inputs, [spec_of(expected)])
        assert expected.isfinite().all() and torch.equal(found, expected)


@pytest.mark.gpu
def test_a_librarys_kernel_or_a_copy_fails_the_recording():
    x = torch.randn(64, 64, device="cuda")
    for run, cause in [(lambda _: [x @ x], "belongs to a library"), (lambda _: [x.clone()], "not a kernel")]:
        with pytest.raises(RuntimeError, match=cause):
            recording.LaunchRecorder([]).record(run, [x])


def test_only_kernels_that_wait_by_themselves_overlap_and_none_overlaps_a_kernel_that_does_not():
    names = [
        "one_token_0",
        "decode_pages_1",
        "triton_poi_fused_index_select_2",
        "one_row_3",
        "one_token_4",
        "kernel_5",
    ]
    launches = [loader.Launch(name, (1, 1, 1), (32, 1, 1), 0, [], {}) for name in names]
    recording.overlap_launches(launches)
    overlaps = {driver.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION: (1,)}
    assert [launch.attributes for launch in launches] == [overlaps, overlaps, {}, {}, overlaps, {}]


def test_every_kernel_that_may_overlap_is_one_that_waits():
    kernels = {name: kernel for module in (gemv, linear, paged) for name, kernel in vars(module).items()}
    for name in overlap.KERNELS:
        assert "begin(HOPPER)" in kernels[name].src and re.search(r"(wait|products)\(.*HOPPER\)", kernels[name].src)
