"""Which edits to Stillframe's own source make cached kernels and packages stale."""

import pytest
from msgspec.structs import replace

from compile.cache import keys
from compile.cache.kernels import KernelCache
from compile.config.overrides import read_settings
from compile.config.plan import Choice
from compile.planner import make_plan
from runtime.package.folder import TOKENIZER
from tests.support import tiny

DOCSTRING, COMMENT, STATEMENT = ('"""', '"""Reworded. '), ("", "# A note.\n\n"), ("", "LIMIT = 1\n")
CPP_COMMENT, CPP_CODE = ("// ", "/* A\nnote. */\n// Reworded. "), ("unroll 8", "unroll 4")


@pytest.fixture(scope="module")
def plan(qwen_checkpoint, tmp_path_factory):
    settings = read_settings([*tiny.DEFAULTS, *tiny.CHAT, "shapes.batch=1", "quantize=int8"])
    return make_plan(settings, qwen_checkpoint, tmp_path_factory.mktemp("plan"))


@pytest.fixture
def survivors(plan, edit, monkeypatch):
    """The stages whose kernels are still found after an edit, where `auto` chose one backend among these."""
    monkeypatch.setattr("compile.cache.kernels.machine_key", lambda _: "this machine")  # It reads all distributions.

    def run(file, change, chosen="inductor", backends=("inductor", "eager")):
        own = replace(plan, stages={name: replace(stage, backends=backends) for name, stage in plan.stages.items()})
        KernelCache(own).keep(dict.fromkeys(plan.stages, Choice(chosen, {"any": TOKENIZER}, {}, {}, [])))
        assert KernelCache(own).fetch().keys() == plan.stages.keys()
        edit(file, *change)
        return set(KernelCache(own).fetch())

    return run


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("compile/backends/kernels/linear.py", DOCSTRING),
        ("compile/graph/operators.py", ('    """', '    """Reworded. ')),
        ("compile/models/text.py", COMMENT),
        ("compile/backends/cpu/few_rows.h", CPP_COMMENT),
        ("compile/backends/eager.py", STATEMENT),
        ("compile/backends/tensorrt.py", STATEMENT),
        ("compile/models/smolvlm.py", STATEMENT),
        ("compile/weights/formats/gptq.py", STATEMENT),
        ("compile/pipeline.py", STATEMENT),
        ("runtime/engine.py", STATEMENT),
        ("runtime/errors.py", STATEMENT),
    ],
)
def test_kernels_outlive_an_edit_that_cannot_change_them(survivors, file, change):
    assert survivors(file, change) == {"vision", "language"}


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("compile/backends/inductor.py", STATEMENT),
        ("compile/backends/gpu.py", STATEMENT),
        ("compile/backends/kernels/ptx.py", ("mul.rn", "mul.rz")),
        ("compile/backends/cpu/few_rows.h", CPP_CODE),
        ("compile/backends/cpu/operators.h", ('"O3,', '"//O3,')),
        ("compile/graph/operators.py", ("-1e30", "-1e20")),
        ("compile/graph/blocks.py", STATEMENT),
        ("compile/models/text.py", STATEMENT),
        ("compile/weights/matrices.py", STATEMENT),
        ("compile/config/buckets.py", ("FEW_ROWS = 16", "FEW_ROWS = 8")),
        ("runtime/package/columns.py", ("PAGE = 16", "PAGE = 32")),
        ("runtime/device/operators.py", STATEMENT),
    ],
)
def test_kernels_are_stale_after_an_edit_that_may_change_them(survivors, file, change):
    assert not survivors(file, change)


def test_an_edit_to_a_vision_tower_keeps_the_language_stage(survivors):
    assert survivors("compile/models/qwen3_vl.py", STATEMENT) == {"language"}


def test_an_edit_to_a_backend_that_auto_prefers_gives_it_another_try(survivors):
    assert not survivors("compile/backends/inductor.py", STATEMENT, chosen="eager")
    assert survivors("compile/backends/inductor.py", STATEMENT, "eager", ("eager",)) == {"vision", "language"}


def test_the_key_names_every_module_of_the_runtime_that_a_kernels_code_draws_on():
    folders = ["graph/*.py", "backends/*/*.py", "backends/t*_operators.py", "models/text.py"]
    names = ("attention", "gpu", "linear_layers", "products", "recording", "tensorrt", "triton", "tuning")
    folders += [f"backends/{name}.py" for name in names]
    files = [path for pattern in folders for path in keys.SOURCE_ROOT.glob(f"compile/{pattern}")]
    imported = {name for path in files for name in keys._imports(path) if name.startswith("runtime")}
    assert imported - {"runtime.errors", "runtime.package.manifest"} == set(keys.COMPILED_IN)


def test_a_package_follows_all_code_and_no_comment(edit):
    def key():
        return keys.package_key(read_settings(["model.weights=random", "device=cpu"]))

    first = key()
    edit("runtime/engine.py", *DOCSTRING)
    edit("compile/pipeline.py", *COMMENT)
    edit("compile/backends/cpu/few_rows.h", *CPP_COMMENT)
    assert key() == first
    edit("runtime/engine.py", *STATEMENT)
    second = key()
    edit("compile/backends/cpu/few_rows.h", *CPP_CODE)
    assert len({first, second, key()}) == 3
