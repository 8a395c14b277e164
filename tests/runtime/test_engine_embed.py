"""`Engine.embed` against transformers, with the example and the manual that use it."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from runtime import InputError
from runtime.frontend.embeddings import Input, embed
from tests.support import embedding
from tests.support.embedding import FRAME, OTHER, SMALL, TEXTS, same
from tests.support.reference import user

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("instruction", [None, "Find the frame."])
def test_texts_get_transformers_embeddings(any_embed, instruction):
    found = any_embed.engine.embed(iter(TEXTS), instruction=instruction)
    assert found.dtype == np.float32 and found == same([any_embed.reference(t, (), instruction) for t in TEXTS])


def test_pictures_get_transformers_embeddings_alone_and_beside_others(vision_embed, tmp_path):
    (path := tmp_path / "frame.jpg").write_bytes(FRAME)
    inputs = [path, "a cat", {"image": SMALL, "text": "Where?", "instruction": " Find it"}, {"image": [SMALL, OTHER]}]
    reference = vision_embed.reference
    expected = [reference("", [FRAME]), reference("a cat"), reference("Where?", [SMALL], "Find it.")]
    assert vision_embed.engine.embed(inputs) == same([*expected, reference("", [SMALL, OTHER])])
    assert vision_embed.engine.embed(np.asarray(Image.open(path))) == same(expected[0])


def test_dimensions_cut_a_vector_and_normalise_it_again(text_embed):
    assert text_embed.engine.embed("a cat", dimensions=16) == same(text_embed.reference("a cat", dimensions=16))
    assert text_embed.engine.embed([], dimensions=16).shape == (0, 16)


def test_a_typed_control_token_stays_text(any_embed):
    tokens = embed(any_embed.frontend, [Input((embedding.END,), None, "input")]).prompt_tokens
    assert tokens > any_embed.reference.inputs(embedding.END)["input_ids"].shape[1] + 3


@pytest.mark.parametrize(
    ("inputs", "options", "cause"),
    [
        (["a", ""], {}, r"inputs\[1\]: It is empty"),
        ([{}], {}, "It is empty"),
        (["a", "x " * 900], {}, r"inputs\[1\]: It has \d+ tokens.*shapes.text_tokens=\d+"),
        ([{"image": [FRAME] * 3}], {}, "480 of them for pictures"),
        ([b"not a picture"], {}, r"inputs\[0\]: .*not an image"),
        ([Path("absent.jpg")], {}, "Cannot read"),
        (["\udc80"], {}, "lone surrogate"),
        ([{"video": FRAME}], {}, "has the key 'video'"),
        ([{"text": 3}], {}, "must be text"),
        (3, {}, "not int"),
        ("a", {"instruction": ["b"]}, "instruction of inputs must be text"),
        *(("a", {"dimensions": n}, "from 1 to 64") for n in (0, 65, True, 1.5)),
    ],
)
def test_bad_input_is_named(vision_embed, inputs, options, cause):
    with pytest.raises(InputError, match=cause):
        vision_embed.engine.embed(inputs, **options)


def test_each_kind_of_package_names_the_build_for_the_other(text_embed, qwen_engine):
    with pytest.raises(InputError, match="workload=embed"):
        qwen_engine.embed("a cat")
    with pytest.raises(InputError, match="reads text alone"):
        text_embed.engine.embed([SMALL])
    for ask in (
        lambda: text_embed.engine.choose(None, "Is it?", ["a", "b"]),
        lambda: text_embed.engine.chat(user("Hi")),
    ):
        with pytest.raises(InputError, match=r"embeddings alone.*workload=score"):
            ask()


def test_the_example_ranks_a_folder_by_a_sentence_and_embeds_each_frame_once(
    vision_embed, tmp_path, monkeypatch, capsys
):
    files = {"a.jpg": FRAME, "b.jpg": SMALL, "c.JPG": OTHER}
    for name, file in (files | {"cut.jpg": FRAME[:100], "notes.txt": b""}).items():
        (tmp_path / name).write_bytes(file)
    monkeypatch.setattr(sys, "argv", ["search.py", str(vision_embed.package), str(tmp_path), "a cat", "--top", "2"])
    example = runpy.run_path(str(ROOT / "examples/search.py"), run_name="__main__")
    first = capsys.readouterr()
    example["main"]()
    again = capsys.readouterr()
    query = vision_embed.reference("a cat", (), example["INSTRUCTION"])
    cosines = sorted(((vision_embed.reference("", [file]) @ query, name) for name, file in files.items()), reverse=True)
    assert first.out.splitlines() == [f"{cosine:.3f}  {tmp_path / name}" for cosine, name in cosines[:2]]
    assert again.out == first.out and "4 of 4" in first.err and "1 of 4" in again.err and "cut.jpg" in again.err


def test_the_manuals_example_runs(vision_embed, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("artifacts").mkdir()
    Path("artifacts/embed").symlink_to(vision_embed.package)
    Path("frame.jpg").write_bytes(SMALL)
    exec((ROOT / "docs/embeddings.md").read_text().partition("```py\n")[2].partition("```")[0], {})
    assert len(capsys.readouterr().out.strip("[] \n").split()) == 3
