"""The Triton attention kernel against PyTorch's. Without a GPU, Triton's interpreter runs it."""

import functools

import pytest
import torch

from compile.graph.operators import Operators, Tree
from tests.support import triton_interpreter

flash = pytest.importorskip("compile.backends.kernels.flash")


@pytest.fixture
def attend(run):
    return functools.partial(run, triton_interpreter.attend)


def random_values(tokens, heads, width):
    return torch.randn(tokens, sum(heads), width, generator=torch.Generator().manual_seed(tokens))


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize(("tokens", "length", "width"), [(64, None, 16), (70, None, 72), (96, 33, 16), (96, 64, 16)])
def test_vision_tokens_see_the_real_patches_and_no_padding(attend, tokens, length, width):
    heads, mask = [2, 2, 2], [] if length is None else [integers(length)]
    qkv = random_values(tokens, heads, width)
    expected = Operators().attend_all(*qkv.split(heads, 1), *mask or [None])
    torch.testing.assert_close(attend(qkv, heads, mask, False, [32, 16, 4, 2, 0]), expected)


def test_each_picture_of_a_pair_sees_itself_alone(attend):
    qkv = random_values(80, [2, 2, 2], 16).view(2, 40, 6, 16)
    expected = [Operators().attend_all(*picture.split(2, 1), None) for picture in qkv]
    torch.testing.assert_close(attend(qkv, [2, 2, 2], [], False, [32, 16, 4, 2, 0]), torch.stack(expected))


@pytest.mark.parametrize("tiling", [[32, 16, 4, 2, 0], [16, 32, 4, 2, 0]])
def test_text_tokens_see_those_before_them_through_shared_key_heads(attend, tiling):
    heads = [4, 2, 2]
    qkv = random_values(77, heads, 32)
    torch.testing.assert_close(
        attend(qkv, heads, [], True, tiling), Operators().attend_text(*qkv.split(heads, 1), None)
    )


@pytest.mark.parametrize("kept", [0, 19])
def test_a_tree_sees_its_ancestors_and_the_kept_prefix_but_no_stale_row(attend, kept):
    heads = [4, 2, 2]
    qkv = random_values(80, heads, 16)
    prefix = [x.contiguous() for x in random_values(40, [2, 2], 16).split(2, 1)]
    for stale in prefix:
        stale[kept:] = torch.nan
    end = integers(*[75] * 20, *[50] * 30, *[75] * 25, *range(76, 81))
    expected = Operators().attend_text(*qkv.split(heads, 1), Tree(end, *prefix, integers(kept)))
    torch.testing.assert_close(attend(qkv, heads, [integers(kept), end, *prefix], True, [32, 16, 4, 2, 0]), expected)


@pytest.mark.parametrize("tree", [False, True])
def test_chosen_rows_are_masked_by_their_place_in_the_sequence(attend, tree):
    heads, rows = [4, 2, 2], integers(74, 0, 49, 19, *range(20, 55))
    qkv, prefix = random_values(80, heads, 16), [x.contiguous() for x in random_values(40, [2, 2], 16).split(2, 1)]
    end = integers(*[75] * 20, *[50] * 30, *[75] * 25, *range(76, 81))
    expected = Operators().attend_text(*qkv.split(heads, 1), Tree(end, *prefix, integers(19)) if tree else None)
    found = attend(qkv, heads, [integers(19), end, *prefix] * tree, True, [32, 16, 4, 2, 0], rows)
    torch.testing.assert_close(found, expected[rows])


def test_a_key_frames_changed_tokens_and_questions_see_their_ancestors(attend):
    heads, rows = [4, 2, 2], integers(*range(17, 40, 2), *range(40, 75), 74, 74)
    qkv, nothing = random_values(80, heads, 16), torch.zeros(1, 2, 16)
    end = integers(*[75] * 45, *[60] * 15, *[75] * 15, *[0] * 5)
    expected = Operators().attend_text(*qkv.split(heads, 1), Tree(end, nothing, nothing, integers(0)))
    torch.testing.assert_close(attend(qkv, heads, [end], True, [16, 16, 4, 2, 0], rows), expected[rows])


@pytest.mark.parametrize(("causal", "width"), [(False, 64), (True, 128)])
def test_it_compiles_for_an_orin_within_its_shared_memory(causal, width):
    q = torch.empty(256, 16, width, dtype=torch.float16)
    mask = [integers(0), *[integers(0), q, q] * causal]
    assert (
        flash.launch(triton_interpreter.ForOrin(flash.kernel), q, q, q, mask, causal, [128, 64, 8, 3, 0]).shape
        == q.shape
    )


def test_short_inputs_that_share_a_step_see_its_opening_and_never_read_one_another(attend):
    heads, nothing = [2, 1, 1], torch.zeros(1, 1, 16)
    qkv, end = random_values(133, heads, 16), integers(*[133] * 5, *[69] * 64, *[101] * 32, *[133] * 32)
    expected = Operators().attend_text(*qkv.split(heads, 1), Tree(end, nothing, nothing, integers(0)))
    qkv[16:64] = torch.nan  # A mask alone would let it through.
    found = attend(qkv, heads, [integers(0), end, nothing, nothing], True, [16, 16, 4, 2, 0])
    torch.testing.assert_close(found[80:], expected[80:])
