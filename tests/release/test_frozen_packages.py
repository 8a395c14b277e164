"""Packages, as each release built them, open today and give the answers that it gave."""

import json
import math

import pytest

from compile.inspect import Inspection
from runtime import Engine, PackageError
from tests.release.calls import CALLS, FOLDERS, OUTSIDE, picture, plain, tables


def recorded(name):
    return json.loads((FOLDERS[name] / f"{name}.json").read_text())


def assert_same(found, expected, place):
    """But for FP32's rounding, and for the fields that a later release adds."""
    if isinstance(expected, dict):
        assert found.keys() >= expected.keys(), place
        for key, item in expected.items():
            assert_same(found[key], item, f"{place}.{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), place
        for index, item in enumerate(expected):
            assert_same(found[index], item, f"{place}[{index}]")
    elif isinstance(expected, float):
        tolerance = {"abs": 1e-4} if place.endswith("logprob") or ".vectors" in place else {"rel": 1e-4, "abs": 0}
        assert found == pytest.approx(expected, **tolerance), place
    else:
        assert found == expected, place


@pytest.fixture
def _outside_backend(monkeypatch):
    monkeypatch.syspath_prepend(OUTSIDE)


@pytest.mark.usefixtures("_outside_backend")
@pytest.mark.parametrize("name", CALLS)
def test_a_package_gives_the_answers_that_the_release_gave(frozen, name):
    expected = recorded(name)
    with Engine.load(frozen / name) as engine:
        for call, ask in CALLS[name].items():
            assert_same(plain(ask(engine)), expected[call], call)


@pytest.mark.parametrize("name", CALLS)
def test_a_package_shows_the_programs_and_kernels_that_it_showed(frozen, name):
    assert_same(tables(Inspection(frozen / name)), recorded(name)["tables"], "tables")


@pytest.mark.parametrize(
    "name",
    ["score", "chat", "smolvlm", "gptq", "fp8"]
    + [pytest.param(name, marks=pytest.mark.slow) for name in ("cameras", "embed", "awq", "split")],
)
def test_a_packages_kernels_match_the_blocks_that_its_blueprint_gives_today(frozen, name):
    inspection = Inspection(frozen / name)
    profile = inspection.profile(None if name in ("gptq", "fp8", "awq") else picture())
    assert {row["kernel"] for row in profile} <= {row["kernel"] for row in inspection.kernels()}
    assert profile and all(row.keys() >= {"calls", "ms", "gflop", "mb", "torch_error"} for row in profile)
    assert all(math.isfinite(row["ms"]) and row["error"] < 1e-4 for row in profile)


@pytest.mark.usefixtures("_outside_backend")
def test_a_package_is_refused_once_its_outside_backend_is_bound_to_something_else(frozen, monkeypatch):
    monkeypatch.setattr("outside_loading.binding", lambda device: {"driver": "2"})
    with pytest.raises(PackageError, match="driver"):
        Engine.load(frozen / "outside")
