import json

import pytest

from compile.bench.generation.trial import fit_prompts
from compile.bench.traffic.bodies import make_bodies
from runtime.generation.sequence import Media
from runtime.inputs.messages import parse_messages
from runtime.inputs.pictures import open_picture, read_data_url
from runtime.inputs.prompts import Prompter
from runtime.package.folder import Package

# Neighbours, and the least change in each digit.
NUMBERS = sorted({*range(20), *(4**digit for digit in range(14)), 4**14 - 1})


@pytest.mark.parametrize("size", [(512, 320), (1280, 720)], ids=["as it is", "shrunk"])
def test_every_body_has_its_own_tile_and_text_and_the_same_length(chat_package, size):
    package = Package.open(chat_package)
    prompter = Prompter(package)
    prompts = fit_prompts(package, prompter, size, 47, 8)
    bodies, names, texts = make_bodies(prompts, 8), set(), set()
    for n in NUMBERS:
        picture, (prompt,) = prompter.build([parse_messages(json.loads(bodies.make(n))["messages"])])
        assert (len(prompt), int((prompt.features < 0).sum())) == (prompts.tokens, 47)
        names.update(Media(picture).names.tolist())
        texts.add(prompt.ids.tobytes())
    assert len(names) == len(texts) == len(NUMBERS)


def test_the_pixels_differ_in_every_part_that_a_model_might_cut_out(chat_package):
    package = Package.open(chat_package)
    bodies, parts = make_bodies(fit_prompts(package, Prompter(package), (640, 480), 47, 8), 8), []
    for n in NUMBERS:
        picture = open_picture(
            read_data_url(json.loads(bodies.make(n))["messages"][0]["content"][0]["image_url"]["url"])
        )
        parts += [picture.crop((x, y, x + 80, y + 80)).tobytes() for x in range(0, 640, 80) for y in range(0, 480, 80)]
    assert len(set(parts)) == len(parts)
