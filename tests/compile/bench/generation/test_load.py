import itertools

import pytest

from compile.bench.generation.load import NoOverlapError, summarise_pace
from compile.bench.streams import Stream


def test_a_batch_counts_only_while_all_of_it_is_decoding():
    # Two steps carry the second's prompt, three both replies, and the last two the second's reply alone.
    moments = list(itertools.accumulate([0.05, 0.05, 0.05, 0.002, 0.002, 0.002, 0.001, 0.001]))
    device = [{"prefill": 0.04 * min(n, 3), "decode": 0.0015 * max(0, n - 3)} for n in range(9)]
    first = Stream(0, moments[:6], device=device[:7])
    second = Stream(0, moments[2:], device=[device[0], *device[3:]])
    pace = summarise_pace([[first, second]])
    assert (pace.batch, pace.ms_per_token, pace.tokens_per_second) == pytest.approx((2, 2, 1000))
    assert pace.device_ms == pytest.approx({"decode": 1.5})
    assert pace.first_token.p50_ms == pytest.approx(100)


def test_replies_that_never_ran_together_are_no_batch():
    with pytest.raises(NoOverlapError, match="Raise --new-tokens"):
        summarise_pace([[Stream(0, [1, 2]), Stream(0, [3, 4])]])
