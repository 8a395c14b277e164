"""The kernels between a layer's products against their definitions. Without a GPU, Triton's interpreter runs them."""

import pytest
import torch

from compile.graph.operators import KeyFrame, Operators, Rotary
from tests.support.triton_interpreter import row_by_row

pytest.importorskip("triton")


def test_the_norm_is_pytorchs(run):
    x, weight = torch.randn(3, 72), torch.randn(72)
    found, _ = run(row_by_row, "rms_norm", x, weight, 0.1)
    torch.testing.assert_close(found, torch.nn.functional.rms_norm(x, [72], weight, 0.1))


@pytest.mark.parametrize(("width", "normed"), [(72, False), (16, True)])
def test_queries_and_keys_are_normed_and_rotated_and_values_left_out(run, width, normed):
    qkv, angles = torch.randn(5, 7, width), torch.randn(5, width // 2)
    rotary = Rotary(torch.randn(5, width) if normed else None, 0.1, angles.cos(), angles.sin())
    torch.testing.assert_close(run(row_by_row, "rotate", qkv, 5, *rotary)[0], Operators().rotate(qkv, 5, rotary))


@pytest.mark.parametrize("patches", [(), (4,)])
def test_a_splice_stores_its_targets_and_gathers_the_whole_sequence(run, patches):
    sources, targets = torch.tensor([[-2, 1, -5, 0, 2, 0], [3, 0, 1, 0, 0, 0]], dtype=torch.int32)
    frame = KeyFrame(*torch.randn(2, 6, *patches, 3, 8), sources, targets[:4])
    k, v = torch.randn(2, 4 * max(patches, default=1), 3, 8)
    found, (_, _, *stored, _, _) = run(row_by_row, "splice", k, v, *frame)
    torch.testing.assert_close(found, Operators().splice(frame, k, v))
    torch.testing.assert_close([x[1:] for x in stored], [frame.keys[1:], frame.values[1:]])
