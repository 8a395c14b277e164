"""Packages that are split over processes, against transformers. Each build has also verified itself, on its ranks."""

import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from msgspec.structs import replace

from compile.inspect import Inspection
from compile.pipeline import report
from runtime import Engine, StillframeError
from runtime.cluster.placement import replica_device
from runtime.core.loop import open_executor
from runtime.device import executor, workers
from runtime.errors import PackageError
from runtime.package.folder import Package
from runtime.package.ranks import rank_manifest
from tests.support import adapters, embedding, tiny
from tests.support.clips import clip, moving
from tests.support.faults import plant
from tests.support.odd_pictures import scene
from tests.support.quantized import AWQ, FP8, GPTQ, WIDTHS, awq, fp8, gptq, write_quantized
from tests.support.reference import TextTransformers, Transformers, frame, reply_error, reply_ids, user
from tests.support.replies import until
from tests.support.serving import CHAT, HELLO, connected, figures, started

BOUND = 1e-4
GREEDY = {"temperature": 0, "ignore_eos": True, "top_logprobs": 5, "repetition_penalty": 2.0}
SMALL_CHAT = ("workload=chat", "shapes.context=512", "shapes.batch=3")
YES_NO = ["yes", "no"]


def ranks_of(pid=None):
    """The worker processes under a process, in order."""
    found = [child for child in psutil.Process(pid).children(recursive=True) if is_alive(child)]
    return sorted((child for child in found if workers.__name__ in " ".join(child.cmdline())), key=lambda p: p.pid)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_generates_alike(engine, reference, conversations):
    replies = engine.chat_many(conversations, max_tokens=8, **GREEDY)
    for messages, reply in zip(conversations, replies, strict=True):
        ids, rows = reference.generate(messages, 8, repetition_penalty=2.0)
        assert reply_ids(reply) == ids and reply_error(reply, rows) < BOUND


def conversations():
    return [
        user("Tell me a story."),
        user("Before:", frame(256, 288, 1), "After:", frame(320, 256, 2), "What changed?"),
        user({"type": "video", "video": clip(moving(20, 160, 96))}, "What happens?"),
    ]


@pytest.fixture(scope="module")
def chat_build(qwen_checkpoint, tmp_path_factory):
    """Two ranks, with a KV head each."""
    return tiny.build_inline(
        qwen_checkpoint, tmp_path_factory.mktemp("split") / "chat", *SMALL_CHAT, "tensor_parallel=2"
    )


@pytest.fixture(scope="module")
def score_build(qwen_checkpoint, tmp_path_factory):
    """Four ranks, which repeat the two KV heads."""
    keys = ("tensor_parallel=4", "shapes.text_tokens=128")
    return tiny.build_inline(qwen_checkpoint, tmp_path_factory.mktemp("split") / "score", *keys)


def test_two_ranks_chat_about_text_pictures_and_video_as_transformers_does_until_one_dies(
    chat_build, qwen_reference, tmp_path, monkeypatch
):
    left, list_weights = [], executor.list_weights
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(executor, "list_weights", lambda own: left.append([*tmp_path.iterdir()]) or list_weights(own))
    with Engine.load(chat_build.folder) as engine:
        assert left == [[]]  # By a signal that came as the weights loaded.
        assert_generates_alike(engine, qwen_reference, conversations())
        (worker,) = ranks_of()
        assert {c.laddr.ip for c in worker.net_connections()} == {"127.0.0.1"}
        own = {c.raddr for c in worker.net_connections() if c.raddr}
        with connected(engine._frontend) as raw:
            held = {key[1]: size for key, size in figures(raw).items() if key[0] == "rank_memory_bytes"}
            assert list(held) == ["0", "1"] and min(held.values()) > 0
            assert raw.get("/health").status_code == 200
            worker.kill()
            until(lambda: raw.get("/health").status_code == 503)
        with pytest.raises(StillframeError, match="rank 1 was killed by signal 9"):
            engine.chat(user("Hello"))
    until(lambda: not own & {c.laddr for c in psutil.Process().net_connections()})


def test_four_ranks_verify_against_transformers_and_end_with_the_build(score_build):
    assert score_build.manifest.ranks == 4 and score_build.verdict.passed and not ranks_of()


@pytest.mark.slow
def test_four_ranks_score_as_transformers_does_and_end_with_their_engine(score_build, qwen_reference):
    picture, instruction = frame(512, 320), "You watch a porch, and answer questions about it. " * 2
    with Engine.load(score_build.folder) as engine:
        for messages in (user("Is it dark?"), *[user(instruction, picture, "Is the door open?")] * 3):
            assert qwen_reference.distance(engine, messages) < BOUND
        assert engine.chat(messages).usage.cached_tokens
        answers = engine.choose_many(picture, {"Open?": YES_NO, "Dark?": YES_NO}, list_choices=False)
        for question, answer in answers.items():
            alone = engine.choose(picture, question, YES_NO, list_choices=False)
            assert answer.probabilities == pytest.approx(alone.probabilities, abs=BOUND)
        others = ranks_of()
    assert len(others) == 3 and not any(process.is_running() for process in others)


def test_a_layer_has_two_all_reduces_and_only_rank_0_sees_pictures_and_samples(chat_build):
    first, second = (rank_manifest(chat_build.manifest, rank) for rank in (0, 1))
    layer = ["text_decode_attention_one", "all_reduce", "text_decode_mlp_one", "all_reduce"]
    shared = ["broadcast", "text_enter", "all_reduce", *layer * 4, "text_head_one", "all_gather"]
    for manifest, expected in ((first, [*shared, "text_sample"]), (second, shared)):
        decode = next(program for program in manifest.programs if (program.kind, program.size) == ("decode", 1))
        assert [call.kernel for call in decode.calls] == expected
        assert decode.values["cache.0"].shape == (512, 2, 1, 32)
        assert ("history" in decode.values) == (manifest is first)
    assert {program.kind for program in second.programs} == {"prefill", "decode"}
    assert not {*first.weights} & {*second.weights}


def test_a_warm_up_keeps_each_shape_that_an_all_reduce_has(score_build):
    program = next(program for program in score_build.manifest.programs if program.kind == "tree")
    shapes = {}
    for call in (*program.calls, *program.first_calls().calls):
        found = [program.values[name] for name in call.inputs if name in program.values]
        assert call.kernel == "all_reduce" or shapes.setdefault(call.kernel, found) == found
    assert sum(call.kernel == "all_reduce" for call in program.first_calls().calls) == 2


def test_the_summary_gives_each_ranks_memory_and_inspect_says_whose_it_shows(chat_build):
    assert str(Inspection(chat_build.folder)).endswith("rank 0 of 2")
    first, second = (line for line in report(chat_build).splitlines() if line.startswith("  rank"))
    # 512 tokens, in four layers of one KV head of 32 in FP32. The text model is 0.3 million weights, less its norms.
    assert first.startswith("  rank 0") and "KV cache 0.5 MB" in first and "weights 0.6 MB, KV cache 0.5 MB" in second


@pytest.mark.slow
def test_inspect_draws_the_collectives_and_profiles_rank_0(chat_build):
    seen = Inspection(chat_build.folder)
    assert any("all_reduce" in text.get_text() for text in seen.draw("decode").axes[0].texts)
    assert {row["kernel"]: row["calls"] for row in seen.profile()}["text_decode_mlp_one"] == 4


def test_a_machine_that_cannot_run_the_ranks_is_told_why(chat_build, monkeypatch):
    on_gpus = replace(chat_build.manifest, device="cuda", ordinal=62)
    with pytest.raises(PackageError, match="split over cuda:62 to cuda:63, and torch sees"):
        open_executor(Package(chat_build.folder, on_gpus))
    with pytest.raises(StillframeError, match="Rebuild without tensor_parallel"):
        replica_device(chat_build.manifest)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(StillframeError, match="tensor_parallel needs torch"):
        open_executor(Package.open(chat_build.folder))


def test_a_rank_that_dies_before_the_rendezvous_fails_the_load_and_is_heard(chat_build, monkeypatch, capfd):
    monkeypatch.setattr(workers, "module_command", lambda _: [sys.executable, "-c", "print('NCCL WARN'); exit(3)"])
    with pytest.raises(PackageError, match="rank 1 ended with status 3"):
        Engine.load(chat_build.folder)
    assert "NCCL WARN" in (printed := capfd.readouterr()).err and not printed.out


@pytest.mark.slow
class TestFailures:
    def test_a_ranks_damaged_weights_fail_the_load_by_name(self, score_build, tmp_path):
        folder = shutil.copytree(score_build.folder, tmp_path / "copy")
        weights = folder / score_build.manifest.rank_weights[1][0]
        weights.write_bytes(weights.read_bytes()[:-4] + b"oops")
        with pytest.raises(PackageError, match=r"Rank 2: .*rank2-000.safetensors has changed"):
            Engine.load(folder)
        assert not ranks_of()

    def test_a_death_within_a_step_fails_its_request_and_ends_the_other_ranks(self, score_build):
        with Engine.load(score_build.folder) as engine, ThreadPoolExecutor(1) as caller:
            (others := ranks_of())[2].suspend()
            future = caller.submit(engine.choose, None, "Is it?", YES_NO)
            until(lambda: engine._frontend.core.stats.running)
            others[2].kill()
            with pytest.raises(StillframeError, match="rank 3 was killed"):
                future.result(60)
            until(lambda: not any(process.is_running() for process in others))

    def test_a_failure_of_rank_0s_device_ends_the_others(self, chat_build, monkeypatch):
        plant(monkeypatch, "text_prefill_mlp", lambda run, inputs: run(inputs[::-1]))
        with Engine.load(chat_build.folder) as engine:
            (worker,) = ranks_of()
            with pytest.raises(StillframeError, match="The device failed"):
                engine.chat(user("Hello"))
            until(lambda: not worker.is_running())

    @pytest.mark.parametrize("frontends", [0, 1])
    @pytest.mark.parametrize("ending", ["a rank is killed", "the server is killed", "all get SIGTERM"])
    def test_no_process_outlives_a_server(self, chat_build, tmp_path, frontends, ending):
        (scratch := tmp_path / "t").mkdir()
        flags = f"--frontends={frontends}"
        with started(["-m", "runtime.serve"], chat_build.folder, tmp_path, flags, TMPDIR=str(scratch)) as (server, raw):
            (worker,), family = ranks_of(server.pid), psutil.Process(server.pid).children(recursive=True)
            if ending == "all get SIGTERM":
                worker.terminate()
            assert raw.post(CHAT, json=HELLO | {"max_tokens": 4}).status_code == 200
            if ending == "a rank is killed":
                worker.kill()
                assert until(lambda: raw.get("/health", headers={"connection": "close"}).status_code == 503)
            else:
                os.kill(server.pid, signal.SIGKILL if ending == "the server is killed" else signal.SIGTERM)
            status = {"a rank is killed": 1, "the server is killed": -signal.SIGKILL, "all get SIGTERM": 0}
            assert server.wait(60) == status[ending]
            until(lambda: not any(map(is_alive, family)))
        assert not list(scratch.rglob("ranks"))

    def test_verification_names_a_wrong_block_of_a_split_layer(self, text_checkpoint, tmp_path, monkeypatch):
        plant(monkeypatch, "text_prefill_mlp", lambda run, inputs: [1.5 * x for x in run(inputs)])
        with pytest.raises(StillframeError, match="The first block to diverge is text_prefill_mlp"):
            tiny.build_inline(text_checkpoint, tmp_path / "package", *SMALL_CHAT, "tensor_parallel=2")
        assert not ranks_of()


@pytest.mark.slow
class TestOtherBuilds:
    def test_four_ranks_under_throughput(self, qwen_checkpoint, qwen_reference, tmp_path):
        keys = (*SMALL_CHAT, "workload=throughput", "shapes.cache_tokens=512", "tensor_parallel=4")
        with Engine.load(tiny.build_inline(qwen_checkpoint, tmp_path / "package", *keys).folder) as engine:
            assert_generates_alike(engine, qwen_reference, conversations() * 2)

    @pytest.mark.parametrize("ranks", [2, 4])
    def test_embeddings_of_texts_and_pictures(self, tmp_path, ranks):
        checkpoint = embedding.write_checkpoint(tiny.QWEN, tmp_path / "checkpoint")
        built = tiny.build_inline(checkpoint, tmp_path / "package", *embedding.SHAPES, f"tensor_parallel={ranks}")
        reference, picture = embedding.Embedder(checkpoint), frame(512, 320)
        with Engine.load(built.folder) as engine:
            found = engine.embed(["A red door", "A van", {"image": picture, "text": "A porch"}])
        expected = [reference("A red door"), reference("A van"), reference("A porch", [picture])]
        np.testing.assert_allclose(found, expected, atol=BOUND)

    def test_key_frames_give_the_answers_of_one_rank(self, qwen_checkpoint, camera_build, tmp_path):
        split = tiny.build_inline(qwen_checkpoint, tmp_path / "package", "shapes.cameras=2", "tensor_parallel=2")
        key, answers = scene(512, 320).astype(np.uint8), []
        (later := key.copy())[64:128, 64:160] += 128
        for built in (camera_build, split):
            with Engine.load(built.folder) as engine:
                answers.append([engine.choose(x, "Is it open?", YES_NO, camera="door") for x in (key, later)][-1])
        assert answers[1].probabilities == pytest.approx(answers[0].probabilities, abs=BOUND)
        assert 0.5 < answers[1].reused == answers[0].reused < 1

    def test_three_ranks_of_smolvlm_pad_an_untied_vocabulary(self, tmp_path):
        geometry = tiny.SMOLVLM | {"text_config": tiny.SMOLVLM["text_config"] | {"intermediate_size": 96}}
        checkpoint = tiny.write_checkpoint(geometry, tmp_path / "checkpoint")
        built = tiny.build_inline(checkpoint, tmp_path / "package", "shapes.images=[512x512]", "tensor_parallel=3")
        reference = Transformers(checkpoint, size={"longest_edge": 512})
        with Engine.load(built.folder) as engine:
            assert reference.distance(engine, user("Is it dark?")) < BOUND

    @pytest.mark.parametrize(("declared", "write"), [(GPTQ, gptq), (FP8, fp8), (AWQ, awq)], ids=["gptq", "fp8", "awq"])
    def test_quantized_checkpoints_generate_as_dequantized(self, tmp_path, declared, write):
        widths = WIDTHS | {"head_dim": 128, "intermediate_size": 256}
        original = tiny.write_checkpoint(tiny.TEXT | widths, tmp_path / "original")
        source, dequantized = write_quantized(original, tmp_path, declared, lambda _, weight: write(weight))
        built = tiny.build_inline(source, tmp_path / "package", *SMALL_CHAT, "tensor_parallel=2")
        with Engine.load(built.folder) as engine:
            assert_generates_alike(engine, TextTransformers(dequantized), [user("Is the door open, or is it shut?")])

    def test_an_adapter_is_merged_into_each_ranks_share(self, text_checkpoint, tmp_path):
        reference = adapters.train(text_checkpoint, tmp_path / "adapter", target_modules="all-linear")
        built = tiny.build_inline(tmp_path / "adapter", tmp_path / "package", *SMALL_CHAT, "tensor_parallel=2")
        with Engine.load(built.folder) as engine:
            assert_generates_alike(engine, reference, [user("Is the door open, or is it shut?")])

    @pytest.mark.parametrize(
        "keys",
        [
            ("dtype=bfloat16", "tensor_parallel=4"),
            ("dtype=float16", "cache_dtype=fp8", "tensor_parallel=2"),
            ("dtype=bfloat16", "quantize=int4", "tensor_parallel=2"),
            ("quantize=int8", "tensor_parallel=2"),
            ("backend=inductor", "shapes.batch=1", "tensor_parallel=2"),
        ],
        ids=" ".join,
    )
    def test_other_types_and_backends_verify(self, tmp_path, keys):
        checkpoint = tiny.write_checkpoint(tiny.TEXT | WIDTHS | {"intermediate_size": 256}, tmp_path / "checkpoint")
        assert tiny.build_inline(checkpoint, tmp_path / "package", *SMALL_CHAT, *keys).verdict.passed
