"""The autotuner's choices, among stand-in kernels whose times are known."""

import itertools

import pytest
import torch

from compile.backends import tuning
from compile.backends.products import Product, Stored


def product(rows):
    return Product(torch.zeros(rows, 8), Stored(torch.zeros(8, 8)), torch.float32)


@pytest.fixture
def launched(monkeypatch):
    """Each launch's name and seconds. `b` after `a` takes no time, as if the two overlapped."""
    launches = []

    def seconds_per_call(run, *_):
        launches.clear()
        run()
        pairs = itertools.pairwise([("", 0), *launches])
        return sum(seconds for (before, _), (name, seconds) in pairs if (before, name) != ("a", "b"))

    monkeypatch.setattr(tuning, "seconds_per_call", seconds_per_call)
    monkeypatch.setattr(tuning, "_count_copies", lambda _: 1)
    return launches


def kernels(launched, **seconds):
    """Each name's seconds at one row and at two."""
    return {name: lambda p, name=name: launched.append((name, seconds[name][len(p.x) - 1])) for name in seconds}


def test_kernels_rank_by_their_total_over_the_lengths_and_one_that_fails_is_named(launched):
    candidates = kernels(launched, short=(1, 9), broken=(), even=(3, 3), long=(6, 1))
    ranking = tuning.rank(candidates, [product(1), product(2)])
    assert [*ranking.kernels] == ["even", "long", "short"] and ranking.kernel is candidates["even"]
    assert "even (1 of 4 failed, first broken: IndexError" in ranking.remark


def test_it_is_an_error_if_no_kernel_runs(launched):
    with pytest.raises(RuntimeError, match="no kernel runs on this GPU"):
        tuning.rank(kernels(launched, one=(), other=()), [product(1)])


def test_a_kernel_that_is_slower_alone_wins_where_it_overlaps_its_neighbour(launched):
    alone = [
        tuning.rank(kernels(launched, **seconds), [product(1)])
        for seconds in ({"a": (1,), "slow": (9,)}, {"b": (3,), "quick": (2,)})
    ]
    assert [next(iter(ranking.kernels)) for ranking in alone] == ["a", "quick"]
    assert [next(iter(ranking.kernels)) for ranking in tuning.rank_in_chain(alone)] == ["a", "b"]
