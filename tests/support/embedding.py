"""Checkpoints in the form of Qwen's embedding models, and transformers' embeddings by those models' own recipes."""

import contextlib
import io
import json
import threading
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing
from transformers import AutoConfig, AutoModel, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from runtime import Engine
from runtime.frontend.embeddings import Input, embed
from runtime.frontend.frontend import Frontend
from tests.support import tiny
from tests.support.reference import frame
from tests.support.replies import until, workload_of

END = "<|endoftext|>"
SHAPES = ("workload=embed", "shapes.text_tokens=256", "shapes.batch=8")
FRAME, SMALL, OTHER = frame(512, 320), frame(256, 256, 1), frame(256, 256, 2)
LONG = "a long text " * 30
TEXTS = ["a cat", "a cat", "a cat on the step", "a", "\n blanks \n", "门开着吗 🚪", LONG, *map(str, range(12))]


def write_checkpoint(geometry, folder):
    """Its tokenizer ends every text. A text model is saved as a base model: no prefix, and no head though untied."""
    tiny.write_checkpoint(geometry, folder)
    words = Tokenizer.from_file(str(folder / "tokenizer.json"))
    words.post_processor = TemplateProcessing(single=f"$A {END}", special_tokens=[(END, words.token_to_id(END))])
    words.save(str(folder / "tokenizer.json"))
    older = {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True, "include_prompt": True}
    pooling = {"pooling_mode": "lasttoken"} if "vision_config" in geometry else older
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    if "vision_config" not in geometry:
        (shard,) = folder.glob("*.safetensors")
        weights = {name.removeprefix("model."): x for name, x in load_file(shard).items()}
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        for path in (shard, folder / "model.safetensors.index.json"):
            path.unlink()
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    return folder


class Embedder:
    def __init__(self, checkpoint):
        self.vision = hasattr(AutoConfig.from_pretrained(checkpoint), "vision_config")
        # Version 4.57's AutoModel would not find Qwen3-VL's weights under their prefix.
        loader = AutoModelForImageTextToText if self.vision else AutoModel
        model = loader.from_pretrained(checkpoint, dtype=torch.float32).eval()
        self.model = model.model if self.vision else model
        self.processor = (AutoProcessor if self.vision else AutoTokenizer).from_pretrained(checkpoint)

    def inputs(self, text="", images=(), instruction=None):
        if not self.vision:
            prompt = f"Instruct: {instruction}\nQuery:{text}" if instruction else text
            return self.processor([prompt], return_tensors="pt", return_token_type_ids=False)
        system = [{"type": "text", "text": instruction or "Represent the user's input."}]
        content = [{"type": "image"}] * len(images) + [{"type": "text", "text": text}]
        turns = [{"role": "system", "content": system}, {"role": "user", "content": content}]
        prompt = self.processor.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        pictures = [Image.open(io.BytesIO(file)).convert("RGB") for file in images]
        media = {"images": pictures, "size": {"shortest_edge": 256 * 256, "longest_edge": 512 * 320}} if images else {}
        return self.processor(text=[prompt], return_tensors="pt", **media)

    @torch.no_grad()
    def __call__(self, text="", images=(), instruction=None, dimensions=None):
        self.model.rope_deltas = None
        hidden = self.model(**self.inputs(text, images, instruction)).last_hidden_state[0, -1, :dimensions]
        return torch.nn.functional.normalize(hidden, dim=0).numpy()


@contextlib.contextmanager
def loaded(geometry, folder):
    checkpoint = write_checkpoint(geometry, folder / "checkpoint")
    package = tiny.build_inline(checkpoint, folder / "package", *SHAPES).folder
    with Engine(frontend := Frontend(package)) as engine:
        yield SimpleNamespace(
            checkpoint=checkpoint, package=package, frontend=frontend, engine=engine, reference=Embedder(checkpoint)
        )


def same(expected):
    return pytest.approx(np.array(expected), abs=2e-5)


def vectors(response):
    assert response.status_code == 200, response.text
    return np.array([item["embedding"] for item in response.json()["data"]])


@contextlib.contextmanager
def held(frontend):
    """The core takes one more request in, and launches nothing until the block ends. Yields its stats before."""
    workload, free, entered = workload_of(frontend), threading.Event(), threading.Event()
    until(lambda: not frontend.core.stats.busy)
    before, launch = frontend.core.stats, workload.launch

    def when_free():
        entered.set()
        free.wait()
        return launch()

    with mock.patch.object(workload, "launch", when_free):
        try:
            first = embed(frontend, [Input((LONG,), None, "first")])
            entered.wait()
            yield before
        finally:
            free.set()
        first.result()


def steps_since(before, frontend):
    until(lambda: not frontend.core.stats.busy)
    return frontend.core.stats.steps - before.steps
