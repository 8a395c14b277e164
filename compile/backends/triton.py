"""Compiles a block to cubins and launch lists, which the runtime replays through the CUDA driver with no torch.

The block goes through AOTInductor with our own kernels in place of cuBLAS's and cuDNN's, so that every kernel is a
Triton kernel whose cubin is in the archive. Each of its shapes is then captured, and the launches are read back.
"""

import tempfile
import zipfile
from pathlib import Path

import msgspec
import torch

from compile.backends import inductor
from compile.graph.blocks import Block, empty
from runtime.device.backends import inductor as loader
from runtime.device.backends.triton import LAUNCHES

SUFFIX = ".zip"
GENERATES = UNPACKS = True

_OPTIONS: dict[str, object] = {
    # Launches are matched to cubins by their kernels' names.
    "triton.unique_kernel_names": True,
    "triton.unique_user_kernel_names": True,
    # A kernel that asserts makes the driver reserve memory for device-side calls. The runtime checks its indices.
    "assert_indirect_indexing": False,
}


def obstacle(device: str) -> str | None:
    return "it needs an NVIDIA GPU, and this build is for the CPU" if device != "cuda" else inductor.obstacle(device)


def lower(block: Block, device: str, path: Path) -> str:
    from compile.backends.gpu import GpuOperators
    from compile.backends.recording import LaunchRecorder

    ops = GpuOperators(block, libraries=False)
    with tempfile.TemporaryDirectory() as folder:
        compiled = Path(folder, f"block{inductor.SUFFIX}")
        inductor.compile_block(block, device, ops, inductor.GPU_OPTIONS | _OPTIONS, compiled)
        with zipfile.ZipFile(compiled) as archive:
            recorder = LaunchRecorder(archive.read(name) for name in archive.namelist() if name.endswith(".cubin"))
        run, buckets = loader.load(compiled, device), []
        for specs in block.uses:
            # Zero is a valid index into every table. The other values do not affect what is launched.
            inputs = [x if x.is_floating_point() else x.zero_() for x in (empty(spec, device) for spec in specs)]
            buckets.append(recorder.record(run, inputs))
        torch.cuda.synchronize()
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(LAUNCHES, msgspec.json.encode(buckets))
        for name in {launch.kernel for bucket in buckets for launch in bucket.launches}:
            archive.writestr(f"{name}.cubin", recorder.cubin(name))
    return "; ".join(ops.remarks)
