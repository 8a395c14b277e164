import math
from functools import partial

import pytest

from compile.checkpoints.description import describe
from compile.checkpoints.random import write_description
from compile.fit.ladder import make_ladder
from compile.models.families import build_model
from compile.settings import Shapes
from compile.tracing.buckets import choose_buckets
from tests.support import tiny


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    """Each family's own rule, from camera sizes and a budget to a layout."""

    def rule(geometry):
        write_description(geometry, folder := tmp_path_factory.mktemp("description"))
        found = describe(folder)
        model = build_model(found.config, found.processor, "float32")
        return lambda images, pixels: model.layout(found.names, Shapes(tuple(images), pixels))

    return {"qwen": rule(tiny.QWEN), "smolvlm": rule(tiny.SMOLVLM)}


@pytest.mark.parametrize("family", ["qwen", "smolvlm"])
@pytest.mark.parametrize("camera", [(1280, 720), (1920, 1080), (1080, 1920), (4000, 3000), (3000, 200), (90, 60)])
@pytest.mark.parametrize("cap", [None, 640 * 480, 4096 * 4096])
def test_one_build_has_an_exact_vision_graph_for_every_rung(layouts, family, camera, cap):
    rungs = make_ladder(partial(layouts[family], [camera]), camera, cap)
    images = [rung.declared for rung in rungs]
    exact = choose_buckets(layouts[family](images, cap), Shapes(tuple(images), cap, 64), "cuda").vision
    for rung in rungs:
        pixels = math.prod(map(int, rung.budget.split("x"))) if rung.budget else cap
        tiles = layouts[family]([camera], pixels).tile_tokens(*camera)
        assert sum(tiles) == rung.tokens and set(tiles) <= set(exact)
    assert [rung.tokens for rung in rungs] == sorted({rung.tokens for rung in rungs}, reverse=True)


def test_qwens_ladder_goes_down_by_tenths_to_the_models_least_size(layouts):
    rungs = make_ladder(partial(layouts["qwen"], [(1280, 720)]), (1280, 720), None)
    names = ["full", "1152x648", "1024x576", "896x504", "768x432", "640x360", "512x288", "384x216"]
    assert [rung.name for rung in rungs] == names
    assert [rung.tokens for rung in rungs] == [880, 720, 576, 420, 312, 220, 144, 72]


@pytest.mark.parametrize(("camera", "cap"), [((4000, 3000), None), ((1280, 960), 2048 * 2048)])
def test_smolvlms_ladder_has_each_count_of_tiles_once(layouts, camera, cap):
    rungs = make_ladder(partial(layouts["smolvlm"], [camera]), camera, cap)
    assert [rung.layout.tiles for rung in rungs] == [4, 3, 2, 1]
