import gc
import logging
import os
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

from compile.config import buckets
from runtime import Engine
from tests.support import build_cache, embedding, tiny
from tests.support.gpu import has_gpu
from tests.support.reference import TextTransformers, Transformers

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


def pytest_configure(config):
    # xdist would start with the files that have the most tests, and leave the longest, an inductor build, for the end.
    config.option.loadscopereorder = False
    gc.set_threshold(50_000)  # Imports and tracing make millions of objects that stay, and each collection walks them.
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it ignored.
    logging.getLogger("torch.__trace").propagate = True  # Or pytest adds a handler, for which torch prints graphs.


def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: item.path.parent != config.rootpath / "tests")  # Those here are long too.
    if not has_gpu():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(scope="session", autouse=True)
def _private_state(tmp_path_factory):
    """Keeps the tests' builds out of the user's cache, and from becoming their package built last."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setenv("STILLFRAME_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _shared_work(tmp_path_factory):
    own = tmp_path_factory.getbasetemp()
    (folder := (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "kernels").mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        build_cache.install(patch, folder)
        yield


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """An engine collects garbage as it loads and closes, which would walk all the libraries' objects each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seeded():
    torch.default_generator.manual_seed(0)


@pytest.fixture(scope="session")
def qwen_checkpoint(tmp_path_factory):
    return tiny.write_checkpoint(tiny.QWEN, tmp_path_factory.mktemp("checkpoints") / "tiny-qwen")


@pytest.fixture(scope="session")
def qwen_package(qwen_checkpoint, tmp_path_factory):
    """FP32 and eager, for a 512×320 camera (160 tokens) and 256 tokens of text. Copy it before changing it."""
    return tiny.build_inline(qwen_checkpoint, tmp_path_factory.mktemp("packages") / "qwen").folder


@pytest.fixture(scope="session")
def qwen_engine(qwen_package):
    with Engine.load(qwen_package) as engine:
        yield engine


@pytest.fixture(scope="session")
def qwen_reference(qwen_checkpoint):
    return Transformers(qwen_checkpoint, size={"shortest_edge": 256 * 256, "longest_edge": 512 * 320})


@pytest.fixture(scope="session")
def camera_build(qwen_checkpoint, tmp_path_factory):
    """`qwen_package`'s build, with room for two key frames."""
    return tiny.build_inline(qwen_checkpoint, tmp_path_factory.mktemp("packages") / "cameras", "shapes.cameras=2")


def build_chat(checkpoint, output):
    """With chunks of 512 tokens, so that a prompt in this small context can take two."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(buckets, "MIN_CHUNK", 512)
        return tiny.build_inline(checkpoint, output, *tiny.CHAT).folder


@pytest.fixture(scope="session")
def chat_package(qwen_checkpoint, tmp_path_factory):
    """The same model and camera under `workload=chat`: a context of 1,024 tokens, and four conversations at once."""
    return build_chat(qwen_checkpoint, tmp_path_factory.mktemp("packages") / "chat")


@pytest.fixture(scope="session")
def chat_engine(chat_package):
    with Engine.load(chat_package) as engine:
        yield engine


@pytest.fixture(scope="session")
def text_checkpoint(tmp_path_factory):
    """Qwen3, with a template that thinks."""
    return tiny.write_checkpoint(tiny.TEXT, tmp_path_factory.mktemp("checkpoints") / "tiny-text")


@pytest.fixture(scope="session")
def text_package(text_checkpoint, tmp_path_factory):
    return build_chat(text_checkpoint, tmp_path_factory.mktemp("packages") / "text")


@pytest.fixture(scope="session")
def text_engine(text_package):
    with Engine.load(text_package) as engine:
        yield engine


@pytest.fixture(scope="session")
def text_reference(text_checkpoint):
    return TextTransformers(text_checkpoint)


@pytest.fixture(scope="session")
def vision_embed(tmp_path_factory):
    """Qwen3-VL under `workload=embed`: its `checkpoint`, `package`, `frontend`, `engine` and `reference`."""
    with embedding.loaded(tiny.QWEN, tmp_path_factory.mktemp("vision-embed")) as model:
        yield model


@pytest.fixture(scope="session")
def text_embed(tmp_path_factory):
    with embedding.loaded(tiny.TEXT, tmp_path_factory.mktemp("text-embed")) as model:
        yield model


@pytest.fixture(params=["vision_embed", "text_embed"])
def any_embed(request):
    return request.getfixturevalue(request.param)
