"""Two pictures of a step in one pass of the vision tower, as a large batch on a GPU has them, against transformers."""

import dataclasses
from unittest import mock

import numpy as np
import pytest
from msgspec import structs

from compile.config.buckets import generation_buckets
from runtime import Engine
from runtime.core.protocol import Job, Query, SamplingParams, Tile
from runtime.frontend.lifecycle import Lifecycle
from runtime.frontend.messages import parse_messages
from tests.support import tiny
from tests.support.gpu import require_backends
from tests.support.reference import frame, user
from tests.support.stepping import Stepper


@pytest.fixture(scope="module")
def package(qwen_checkpoint, tmp_path_factory):
    def as_on_a_gpu(processor, shapes, device, fp8_cache):
        large = generation_buckets(processor, structs.replace(shapes, batch=64), "cuda")
        own = generation_buckets(processor, shapes, device, fp8_cache)
        return dataclasses.replace(own, paired_vision=large.paired_vision, features=large.features)

    with mock.patch("compile.planner.generation_buckets", as_on_a_gpu):
        return tiny.build_inline(qwen_checkpoint, tmp_path_factory.mktemp("packages") / "paired", *tiny.CHAT).folder


def test_pictures_of_one_shape_share_a_pass_and_the_others_go_alone(package, qwen_reference):
    stepper, sizes = Stepper(package), [(512, 320), (320, 512), (256, 256), (512, 320), (512, 320)]
    conversations = [user(frame(*size, seed), "What?") for seed, size in enumerate(sizes)]
    conversations[3:] = [user(frame(*sizes[3], 3), "or", frame(*sizes[4], 4))]
    replies = stepper.finish(*(stepper.start(messages, 2) for messages in conversations))
    assert [stepper.launched[kind] for kind in ("paired_vision", "vision", "padded_vision")] == [1, 2, 1]
    assert max(map(qwen_reference.error, conversations, replies)) < 1e-3


@pytest.mark.parametrize("faulty_first", [False, True])
def test_a_fault_in_one_of_a_pair_fails_its_own_request_alone(package, qwen_reference, faulty_first):
    stepper, messages = Stepper(package), user(frame(512, 320), "What?")
    _, (prompt,) = stepper.frontend.prompter.build([parse_messages(messages)])
    job = Job([Tile(np.zeros((160, 4, 5), np.uint8), 10, 16)], [Query(prompt)])
    starts = [
        lambda: stepper.start(messages, 2),
        lambda: stepper.frontend._submit(job, SamplingParams(max_tokens=1), Lifecycle(), lambda _: None),
    ]
    order = -1 if faulty_first else 1
    sound, faulty = [start() for start in starts[::order]][::order]
    assert qwen_reference.error(messages, *stepper.finish(sound)) < 1e-3
    assert "failed on this request" in str(faulty.exception(0))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "tensorrt"])
def test_a_large_batch_on_a_gpu_pairs_pictures_without_torchs_kernels(
    qwen_checkpoint, qwen_reference, tmp_path, backend
):
    require_backends(backend)
    keys = ("device=cuda", "dtype=float16", f"vision.backend={backend}", "language.backend=eager", "shapes.batch=64")
    built = tiny.build_inline(qwen_checkpoint, tmp_path / "package", *tiny.CHAT, *keys)
    assert "paired_vision" in {program.kind for program in built.manifest.programs}
    conversations = [user(frame(512, 320, 0), "or", frame(512, 320, 1))]
    with Engine.load(built.folder) as engine:
        replies = engine.chat_many(conversations, max_tokens=2, ignore_eos=True, top_logprobs=3)
    assert max(map(qwen_reference.error, conversations, replies)) < 0.06
