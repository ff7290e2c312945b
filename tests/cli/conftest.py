import pytest
from support.cli import clean_tree


@pytest.fixture
def data(tmp_path):
    """Six sound images in the classes a and b."""
    return clean_tree(tmp_path / "data")


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # so that what a scan adds to sys.path is undone
