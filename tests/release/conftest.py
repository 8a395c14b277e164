"""These tests hold what each release promised. They import public names alone, so that no refactoring touches them."""

import tarfile

import pytest

from tests.release.calls import FOLDERS


@pytest.fixture(scope="session")
def frozen(tmp_path_factory):
    """A folder of all releases' packages, by name."""
    folder = tmp_path_factory.mktemp("frozen")
    for name, release in FOLDERS.items():
        with tarfile.open(release / f"{name}.tar.xz") as tar:
            tar.extraction_filter = getattr(tarfile, "data_filter", None)  # Python 3.10 had none at first.
            tar.extractall(folder)
    return folder
