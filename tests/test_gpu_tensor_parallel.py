"""Tensor parallelism on one GPU: two ranks that share it through gloo, and one rank's NCCL in CUDA graphs."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from compile.config.overrides import read_settings
from compile.pipeline import build, report
from compile.progress import Progress
from runtime import Engine
from runtime.device.collectives import Collectives
from runtime.device.executor import Executor
from runtime.device.interface import Pointer, Storage
from runtime.device.torch_device import TorchDevice
from runtime.package.manifest import Call, Program, Spec
from runtime.package.ranks import SHARE_VARIABLE
from tests.support import tiny
from tests.support.gpu import require_backends
from tests.support.reference import Transformers, frame, user

pytestmark = pytest.mark.gpu

GEOMETRY = tiny.QWEN | {"text_config": tiny.QWEN["text_config"] | {"intermediate_size": 128}}
CHAT = ("workload=chat", "shapes.context=320", "shapes.batch=2")
# The language stage's backend, and the keys of its build.
BUILDS = {"eager": CHAT, "inductor": CHAT, "triton": ("shapes.text_tokens=64",)}
BOUND = 0.06
CONVERSATIONS = [user("Tell me a story."), user(frame(256, 256), "What is this?")]


def test_nccls_steps_are_captured_in_a_graph_and_replay_on_new_values(tmp_path):
    calls = (
        Call("broadcast", ("x",), ("%1",)),
        Call("double", ("%1",), ("%2",)),
        Call("all_reduce", ("%2", "x"), ("%3",)),
        Call("all_gather", ("%3",), ("y",)),
    )
    values = dict.fromkeys(("x", "%1", "%2", "%3"), Spec("float16", (4, 8))) | {"y": Spec("float16", (4, 6))}
    programs = [Program("any", 4, calls, values)]

    def run():
        collectives, device = Collectives(str(tmp_path / "ranks"), 0, 1, gpu=0), TorchDevice("cuda")
        x, y = (torch.zeros(values[name].shape, dtype=torch.float16, device="cuda") for name in "xy")
        pointers = {"x": Pointer(x.flatten().view(torch.uint8)), "y": Pointer(y.flatten().view(torch.uint8))}
        kernels = collectives.kernels(programs) | {"double": lambda inputs: [2 * inputs[0]]}
        (replay,) = device.capture(programs, Storage(kernels, {}, pointers))
        captured, found = isinstance(getattr(replay, "__self__", None), torch.cuda.CUDAGraph), []
        for first in (0, 100):
            x.copy_(torch.arange(first, first + 32).view(4, 8))
            replay()
            found.append(y.tolist())
        del replay
        collectives.close()
        return captured, found

    with ThreadPoolExecutor(1) as thread:  # A device belongs to its thread.
        captured, found = thread.submit(run).result()
    assert captured
    np.testing.assert_array_equal(found, [3 * np.arange(n, n + 32).reshape(4, 8)[:, :6] for n in (0, 100)])


@pytest.fixture(scope="module", params=BUILDS)
def built(request, tmp_path_factory):
    require_backends(backend := request.param)
    folder = tmp_path_factory.mktemp(backend)
    checkpoint = tiny.write_checkpoint(GEOMETRY, folder / "checkpoint")
    arguments = [f"model.source={checkpoint}", f"output={folder}/package", "shapes.images=256x256", "dtype=float16"]
    arguments += ["vision.backend=eager", f"language.backend={backend}", "tensor_parallel=2", *BUILDS[backend]]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(SHARE_VARIABLE, "1")
        with tiny.inline_children() if backend == "eager" else contextlib.nullcontext():
            made = build(read_settings(arguments), Progress(quiet=True))
        print(report(made))
        yield made, checkpoint


def replies(engine, built):
    options = {"max_tokens": 12, "ignore_eos": True} if built.manifest.generates else {}
    return [engine.chat(messages, temperature=0, top_logprobs=3, **options) for messages in CONVERSATIONS]


def test_two_ranks_on_one_gpu_have_transformers_logprobs(built):
    made, checkpoint = built
    reference = Transformers(checkpoint, size={"shortest_edge": 256 * 256, "longest_edge": 256 * 256})
    with Engine.load(made.folder) as engine:
        for messages, reply in zip(CONVERSATIONS, replies(engine, made), strict=True):
            assert reference.error(messages, reply) < BOUND
        print("Each rank holds", held := engine._frontend.core.stats.rank_bytes)
    assert len(held) == 2 and min(held) > 0


def test_rank_0_alone_computes_alike_in_graphs_with_nccl_and_uncaptured_with_gloo(built, tmp_path, monkeypatch):
    """Its answers are those of half a model, so only the two ways of running it are compared."""
    made, vocabulary, found, groups = built[0], GEOMETRY["text_config"]["vocab_size"], [], []

    def alone(gpu, package):
        groups.append(group := Collectives(str(tmp_path / f"ranks-{gpu}"), 0, 1, gpu))
        steps = group.kernels(package.manifest.programs)
        gather = steps["all_gather"]
        steps["all_gather"] = lambda inputs: [gather(inputs)[0].repeat(1, 2) - torch.arange(vocabulary, device="cuda")]
        return Executor(package, collectives=steps)

    for gpu in (None, 0):
        monkeypatch.setattr("runtime.core.transport.open_executor", functools.partial(alone, gpu))
        with Engine.load(made.folder) as engine:
            found.append([token.logprob for reply in replies(engine, made) for token in reply.tokens])
            runs = engine._frontend.core.client.loop.workload.executor._replays
            text = [run for (kind, _), run in runs.items() if kind in ("prefill", "decode", "causal", "tree")]
            captured = {isinstance(getattr(run, "__self__", None), torch.cuda.CUDAGraph) for run in text}
            del runs, text
        groups[-1].close()
        # `eager` reads a step's lengths on the host, so it is never captured when it generates.
        assert captured == {gpu is not None and made.backends["language"] != "eager"}
    np.testing.assert_allclose(*found, atol=1e-3)
