"""Each patch of a library, and each use of its private code, still does what the compiler needs.

The source marks them `Private API` or `A patch`, with their range of versions. When a test here fails on a newer
version, adapt or drop the code in question. When all pass, the range can grow.
"""

import inspect
import itertools
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

from compile.assemble import Assembler
from compile.backends import cpu, eager, inductor, inductor_patches
from compile.config.overrides import read_settings
from compile.graph.blocks import Recorder, block
from compile.graph.operators import Operators
from compile.models.layers import Constant, Linear
from compile.models.smolvlm import SmolVLM
from compile.planner import make_plan
from compile.verify import reference
from compile.weights.convert import convert_weights
from compile.weights.matrices import read_layout
from runtime.frontend.prompts import Prompter
from runtime.package.folder import Package
from tests.support import tiny


def every_piece_declares_its_array():
    """Pieces of generated code are written to short-lived buffers, as in Inductor's own passes."""
    from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu

    wrapper = object.__new__(CppWrapperCpu)
    wrapper.int_array_id, wrapper.declared_int_array_vars = itertools.count(), set()
    wrapper.codegen_int_array_var_cache = {}

    def declares():
        piece = []
        return f" {wrapper.codegen_int_array_var('{1, 2}', piece.append)}[]" in "".join(piece)

    return all(declares() for _ in range(100))


def test_inductor_still_loses_the_declarations_of_arrays_and_the_patch_keeps_them():
    assert torch.__version__ < "2.11" or not every_piece_declares_its_array()
    with inductor_patches.arrays_always_declared():
        assert every_piece_declares_its_array()


@pytest.mark.skipif(torch.__version__ < "2.11", reason="our kernels use no TMA there")
def test_scratch_memory_grows_with_the_grid_once_and_torch_2_11_needs_the_patch_for_that():
    from torch._inductor.codegen.common import TritonScratchWorkspace
    from torch._inductor.codegen.cuda.device_op_overrides import CUDADeviceOpOverrides

    def factors():
        lines, _ = CUDADeviceOpOverrides().cpp_scratch(0, TritonScratchWorkspace(256, lambda: "uint8"))
        return "".join(lines).count("grid_0 * grid_1 * grid_2")

    assert not torch.__version__.startswith("2.11") or factors() == 0
    with inductor_patches.scratch_for_every_program():
        assert factors() == 1


def test_inductor_still_drops_a_limit_on_registers_and_the_patch_sets_it():
    triton = pytest.importorskip("triton")
    from torch._inductor.runtime.triton_heuristics import config_to_dict

    from compile.backends.kernels import flash

    assert "maxnreg" not in config_to_dict(triton.Config({}, maxnreg=128))
    source = triton.compiler.ASTSource(flash.kernel, {}, {"REGISTERS": 128})
    with mock.patch.object(triton, "compile") as compile_kernel, inductor_patches.register_limits():
        triton.compile(source, target="any", options={"num_warps": 4})
    compile_kernel.assert_called_once_with(source, "any", {"num_warps": 4, "maxnreg": 128})


def test_inductor_still_takes_impure_assembly_to_write_to_every_input_and_the_patch_ends_that():
    from torch._higher_order_ops.triton_kernel_wrap import Intermediate, Op

    operation = Op("tt.elementwise_inline_asm", None, [], Intermediate(0), is_pure=False)
    with inductor_patches.assembly_writes_no_input():
        assert Op("tt.elementwise_inline_asm", None, [], Intermediate(0), is_pure=False).is_pure
    assert not operation.is_pure and "op.is_pure" in inspect.getsource(inspect.getmodule(Op))


def test_inductor_has_the_options_and_entry_points_that_we_use():
    from torch._inductor import aoti_compile_and_package, config
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    with config.patch(inductor.OPTIONS | inductor.GPU_OPTIONS | inductor.CPU_OPTIONS | cpu.custom_op_options()):
        assert callable(aoti_compile_and_package) and cache_dir()


def test_torchs_gpu_kernels_take_the_arguments_that_we_give():
    """A build passes over one that raises, so it would only get slower."""
    attention = pytest.importorskip("compile.backends.attention")
    from compile.backends.linear_layers import LinearOperators

    q = torch.empty(64, 4, 64, dtype=torch.float16, device="meta")
    assert all(kernel(q, q, q, [], True).shape == q.shape for kernel in (attention._cudnn, attention._flash_attention))
    x, weight, bias = torch.randn(4, 8), torch.randn(16, 8), torch.randn(16)
    found, expected = (
        LinearOperators.gelu_linear(mock.Mock(libraries=True), x, weight, bias),
        Operators().gelu_linear(x, weight, bias),
    )
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)  # A CPU has the erf form.
    names = [argument.name for argument in torch.ops.aten._scaled_mm.default._schema.arguments]
    assert names[2:4] == ["scale_a", "scale_b"] and "out_dtype" in names and callable(torch._scaled_mm)


def test_torchs_int4_kernel_for_a_cpu_has_a_layout_that_we_know():
    """weights/test_matrices.py checks its products."""
    assert read_layout()[0] in (16, 32, 64) and torch.ops.aten._weight_int4pack_mm_for_cpu


def test_a_constant_stays_in_float32_when_its_model_is_converted():
    assert torch.nn.Sequential(Constant(torch.ones(2))).half()[0].values.dtype == torch.float32


def test_a_block_takes_nested_arguments_and_its_childrens_weights_and_is_written_as_aten_operators(tmp_path):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.child = Linear(4, 4)

        @block("layer")
        def forward(self, pair):
            return self.child(pair[0])

    recorder = Recorder(model := Model().to("meta"))
    recorder.record("any", 2, lambda: {"y": model((recorder.input("x", "float32", 2, 4), None))})
    inputs = torch.randn(2, 4), torch.randn(4, 4), torch.randn(4)
    assert torch.equal(recorder.blocks["layer"].function(Operators())(*inputs)[0], torch.nn.functional.linear(*inputs))
    eager.lower(recorder.blocks["layer"], "cpu", tmp_path / "layer.json")
    assert [step["op"] for step in json.loads((tmp_path / "layer.json").read_text())["steps"]] == ["linear.default"]


def test_a_process_pool_lists_its_workers():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert [pool.submit(os.getpid).result()] == [worker.pid for worker in pool._processes.values()]


def test_transformers_misnumbers_smolvlms_patches_before_version_5_and_the_patch_corrects_that():
    config = transformers.AutoConfig.for_model(**tiny.SMOLVLM | {"pad_token_id": None})
    model, seen = transformers.AutoModelForImageTextToText.from_config(config), []
    embeddings = model.model.vision_model.embeddings
    embeddings.position_embedding.register_forward_hook(lambda _, ids, __: seen.append(ids[0].flatten().tolist()))
    for patch in (lambda *_: None, SmolVLM.patch_reference):
        patch(None, model)
        embeddings(torch.zeros(1, 3, 512, 512), torch.ones(1, 32, 32, dtype=torch.bool))
    assert [ids == list(range(1024)) for ids in seen] == [not transformers.__version__.startswith("4."), True]


@pytest.mark.filterwarnings("error::FutureWarning")
def test_the_reference_rounds_each_layers_cache_multiplies_in_float32_and_uses_nothing_deprecated(
    qwen_checkpoint, tmp_path, monkeypatch
):
    settings = read_settings([*tiny.DEFAULTS, *tiny.CHAT, "shapes.batch=1", "cache_dtype=fp8"])
    Assembler(plan := convert_weights(make_plan(settings, qwen_checkpoint, tmp_path))).write({})
    monkeypatch.setattr(reference, "_linear_in_float32", linear := mock.Mock(wraps=reference._linear_in_float32))
    monkeypatch.setattr(reference._Fp8Cache, "update", update := mock.Mock(side_effect=lambda k, v, *_, **__: (k, v)))
    model = reference.Reference(plan, torch.bfloat16)
    assert hasattr(model._model.model, "rope_deltas")
    assert np.isfinite(model.logprobs(None, Prompter(Package.open(plan.package)).place([1, 2, 3], None), [2])).all()
    layers = tiny.QWEN["text_config"]["num_hidden_layers"]
    assert (update.call_count, linear.call_count) == (layers, 7 * layers + 1)
