"""Runs full-size models' blocks on shapes alone, and compiles each of our kernels that they launch for an Orin.

On a board, autotuning skips a tiling that does not fit. The last must, and so do the first for integer weights.
"""

import pytest

from compile.backends import gpu
from compile.backends.kernels import flash, gemv, int_matmul, linear, matmul, paged, quantized, rowwise, sampler
from compile.config.buckets import generation_buckets, scoring_buckets
from compile.config.overrides import read_settings
from compile.graph.blocks import empty, spec_of
from compile.graph.operators import Operators
from compile.models.families import build_model
from compile.models.programs import record_programs
from compile.weights import random
from compile.weights.description import describe
from compile.weights.quantization import apply_quantization, choose_quantization
from tests.support.gpu import pretend_orin, skip_autotuning
from tests.support.triton_interpreter import ForOrin


@pytest.fixture
def compiled(monkeypatch):
    """The names of the kernels compiled so far."""
    names = set()

    def for_orin(kernel):
        names.add(f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}")
        return ForOrin(kernel)

    for module in (flash, gemv, int_matmul, linear, matmul, paged, quantized, rowwise, sampler):
        monkeypatch.setattr(module, "wrap_triton", for_orin)
    pretend_orin(monkeypatch)
    return names


def blocks_of(arguments, folder):
    settings = read_settings([*arguments.split(), "model.weights=random"])
    random.write_description(settings.model.geometry, folder)
    found = describe(folder, video=settings.generates)
    model = build_model(found.config, found.processor_config, "float16", "float16")
    processor = model.make_processor(found.names, settings.shapes)
    if settings.generates:
        buckets = generation_buckets(processor, settings.shapes, "cuda", settings.cache_dtype == "fp8")
    else:
        buckets = scoring_buckets(processor, settings.shapes)
    model = apply_quantization(model, choose_quantization(model, found.config, settings, "cuda"))
    return record_programs(model, buckets, False)[1].values()


@pytest.mark.parametrize(
    ("arguments", "place", "expected"),
    [
        (
            "model=qwen3-vl-2b shapes.cameras=1",
            -1,
            {"flash.kernel", "matmul.kernel", "linear.one_row", "rowwise.splice_kernel"},
        ),
        (
            "model=qwen3-vl-2b workload=chat",
            -1,
            {
                "linear.few_rows",
                "paged_decode.decode_pages",
                "paged_prefill.prefill_attention",
                "sampler.sample_tokens",
            },
        ),
        pytest.param(
            "model=qwen3-0.6b-gptq-int4 workload=chat",
            0,
            {"int_matmul.int_matmul_kernel", "gemv.one_token"},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_every_kernel_compiles_within_an_orins_shared_memory(
    compiled, tmp_path, monkeypatch, arguments, place, expected
):
    skip_autotuning(monkeypatch, place)
    for block in blocks_of(arguments, tmp_path):
        inputs = [empty(spec, "meta") for spec in block.uses[-1]]
        found, defined = (
            block.function(ops)(*inputs) for ops in (gpu.GpuOperators(block, libraries=False), Operators())
        )
        assert [*map(spec_of, found)] == [*map(spec_of, defined)]
    assert expected <= compiled
