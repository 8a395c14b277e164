import pytest

from tests.support import tiny


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STILLFRAME_CACHE", str(tmp_path / "cache"))
    with tiny.inline_children():
        yield tmp_path / "cache"
