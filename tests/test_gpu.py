"""Real builds on a GPU, through every backend, against transformers on the CPU."""

import contextlib
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from msgspec.structs import replace

from compile.config.overrides import read_settings
from compile.inspect import Inspection
from compile.pipeline import build
from compile.progress import Progress
from compile.verify.pictures import draw_picture
from compile.verify.running import Runner
from compile.verify.verdict import Case
from runtime import Engine
from runtime.core.protocol import Job, Query
from runtime.frontend.messages import Message
from runtime.frontend.prompts import Prompter
from runtime.package.folder import Package, read_manifest, write_manifest
from tests.support import tiny
from tests.support.gpu import require_backends
from tests.support.reference import Transformers

pytestmark = pytest.mark.gpu

# As the 8B has it: vision heads that are 72 wide, and a head of its own.
QWEN = tiny.QWEN | {"tie_word_embeddings": False, "vision_config": tiny.QWEN["vision_config"] | {"hidden_size": 144}}
QWEN_OPTIONS = {"size": {"shortest_edge": 256 * 256, "longest_edge": 512 * 320}}
SMOLVLM_OPTIONS = {"size": {"longest_edge": 1024}}
BUILDS = {
    "qwen_tensorrt": (QWEN, QWEN_OPTIONS, "512x320", "tensorrt", "tensorrt", "float16"),
    "qwen_inductor": (QWEN, QWEN_OPTIONS, "512x320", "inductor", "inductor", "float16"),
    "qwen_triton": (QWEN, QWEN_OPTIONS, "512x320", "triton", "triton", "float16"),
    "qwen_auto": (QWEN, QWEN_OPTIONS, "512x320", "auto", "auto", "float16"),
    "smolvlm_triton": (tiny.SMOLVLM, SMOLVLM_OPTIONS, "1024x1024", "triton", "triton", "float16"),
    "smolvlm_mixed": (tiny.SMOLVLM, SMOLVLM_OPTIONS, "1024x1024", "inductor", "tensorrt", "float16"),
    "qwen_apart": (QWEN, QWEN_OPTIONS, "512x320", "eager", "tensorrt", "auto"),
    "smolvlm_eager": (tiny.SMOLVLM, SMOLVLM_OPTIONS, "1024x1024", "eager", "eager", "float32"),
}
# On log-probabilities. FP16 moves them by about 0.01, and a wrong position or a dropped feature by ten times the bound.
# Under `auto`, vision on the CPU may be in BF16.
BOUNDS = {"float16": 0.05, "auto": 0.15, "float32": 0.001}
SIZES = [(512, 320), (300, 400), None, (1, 1), (1920, 1080), (512, 320)]
INSTRUCTION = "You watch the front door of a house, and you answer in one word."


@pytest.fixture(scope="module", params=BUILDS)
def built(request, tmp_path_factory):
    geometry, options, size, vision, language, dtype = BUILDS[request.param]
    require_backends(*{vision, language} - {"auto"})
    folder = tmp_path_factory.mktemp(request.param)
    checkpoint = tiny.write_checkpoint(geometry, folder / "checkpoint")
    arguments = [f"model.source={checkpoint}", f"output={folder}/package", f"shapes.images={size}", f"dtype={dtype}"]
    arguments += [f"vision.backend={vision}", f"language.backend={language}", "shapes.text_tokens=96", "jobs=3"]
    arguments += ["vision.device=cpu"] * request.param.endswith("apart")
    package = build(read_settings(arguments), Progress(quiet=True)).folder
    manifest = read_manifest(package)  # On a model this small, a build may find that no prefix is worth keeping.
    write_manifest(package, replace(manifest, limits=replace(manifest.limits, shortest_prefix=32)))
    with Engine.load(package) as engine:
        yield package, engine, Transformers(checkpoint, **options), BOUNDS[dtype]


def conversation(size):
    picture = [{"type": "image", "image": draw_picture(*size)}] if size else []
    return [{"role": "user", "content": [*picture, {"type": "text", "text": "Is the door open?"}]}]


def top(engine, size):
    return {t.id: t.logprob for t in engine.chat(conversation(size), top_logprobs=20).tokens[0].top_logprobs}


def test_every_size_gives_transformers_logprobs(built):
    _, engine, reference, bound = built
    for size in SIZES:
        ours = top(engine, size)
        expected = reference.logprobs(conversation(size))[list(ours)]
        # The two libraries' resizing differs by a grey level here and there.
        np.testing.assert_allclose(list(ours.values()), expected, atol=bound + 0.01 * bool(size))


def test_a_replay_keeps_nothing_of_other_threads_requests(built):
    engine = built[1]
    alone = [top(engine, size) for size in SIZES]
    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(lambda size: top(engine, size), SIZES[::-1] * 5)) == alone[::-1] * 5


def test_graphs_replay_alike_in_any_order(built):
    """TensorRT's graphs may share an execution context, which then holds the shapes of the one captured last."""
    package = Package.open(built[0])
    programs = [program for program in package.manifest.programs if program.kind in ("causal", "tree")]
    prompter, random, jobs = Prompter(package), np.random.default_rng(0), []
    for size in SIZES[:-1]:
        tiles, (prompt,) = prompter.build([[Message("user", (draw_picture(*size), "?") if size else ("?",))]])
        for kind, bucket in ((program.kind, program.size) for program in programs if program.size > len(prompt)):
            whole = prompt.extended(random.integers(256, size=bucket - len(prompt)).tolist())
            jobs.append(Job(tiles, [Query(whole[: bucket - n], (), range(32)) for n in range(1 + (kind == "tree"))]))

    def replay_all():
        with contextlib.closing(Runner(package, prompter.tokenizer)) as runner:
            first = [runner.run_case(Case(job, [])) for job in jobs]
            for n in random.permutation(3 * len(jobs)) % len(jobs):
                np.testing.assert_array_equal(runner.run_case(Case(jobs[n], [])), first[n])

    with ThreadPoolExecutor(1) as thread:  # A device belongs to its thread.
        thread.submit(replay_all).result()


def test_shared_questions_and_a_kept_instruction_give_the_unshared_answers(built):
    _, engine, _, bound = built
    frame, questions = draw_picture(512, 320), {"Who?": ["red car", "red van"], "Dark?": ["yes", "no"]}
    alone = {}
    for question, choices in questions.items():
        engine.choose(None, "Anything else?", ["a", "b"])  # An instruction is kept only once it comes twice running.
        alone[question] = engine.choose(frame, question, choices, instruction=INSTRUCTION)
    for _ in range(3):
        for question, answer in engine.choose_many(frame, questions, instruction=INSTRUCTION).items():
            assert answer.probabilities == pytest.approx(alone[question].probabilities, abs=bound / 2)


def test_a_kept_instruction_ahead_of_a_picture_gives_transformers_logprobs(built):
    _, engine, reference, bound = built
    (turn,) = conversation((512, 320))
    messages = [turn | {"content": [{"type": "text", "text": INSTRUCTION}, *turn["content"]]}]
    reply = [engine.chat(messages, top_logprobs=20) for _ in range(3)][-1]
    ours = {token.id: token.logprob for token in reply.tokens[0].top_logprobs}
    assert reply.usage.cached_tokens >= 32
    np.testing.assert_allclose(list(ours.values()), reference.logprobs(messages)[list(ours)], atol=bound + 0.01)


def test_inspection_finds_every_kernels_launches_time_and_error(built):
    seen = Inspection(built[0])
    assert all(seen.fused(row["kernel"]) for row in seen.kernels())
    with ThreadPoolExecutor(1) as thread:  # A device belongs to its thread.
        assert all(row["ms"] > 0 and row["error"] < built[3] for row in thread.submit(seen.profile).result())


def test_only_a_package_with_a_torch_backend_imports_torch(built):
    script = (
        "import sys, runtime; runtime.Engine.load(sys.argv[1]).choose(None, 'Is it?', ['a', 'b']);"
        "print(*sorted({'torch', 'transformers'} & sys.modules.keys()))"
    )
    imported = subprocess.run([sys.executable, "-c", script, built[0]], capture_output=True, text=True, check=False)
    assert imported.returncode == 0, imported.stderr
    used = {kernel.backend for kernel in read_manifest(built[0]).kernels.values()}
    assert imported.stdout.split() == ([] if used <= {"tensorrt", "triton"} else ["torch"])


def test_compute_sanitizer_finds_nothing_in_a_replay_of_launch_lists(built):
    if set(read_manifest(built[0]).bindings) != {"triton"} or not shutil.which("compute-sanitizer"):
        pytest.skip("needs a triton package and compute-sanitizer")
    script = (
        "import sys, numpy, runtime; engine = runtime.Engine.load(sys.argv[1]);"
        "engine.choose_many(numpy.zeros((320, 512, 3), 'uint8'), {'Who?': ['a', 'b'], 'Dark?': ['yes', 'no']})"
    )
    # Some calls of the driver are expected to fail, such as asking whether an event has been reached.
    sanitizer = ["compute-sanitizer", "--report-api-errors=no", "--error-exitcode=1"]
    ran = subprocess.run(
        [*sanitizer, sys.executable, "-c", script, built[0]], capture_output=True, text=True, check=False
    )
    assert ran.returncode == 0 and "ERROR SUMMARY: 0 errors" in ran.stdout, ran.stdout + ran.stderr
