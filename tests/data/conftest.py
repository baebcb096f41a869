import pytest


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    """Unpacked archives stay out of the user's cache."""
    monkeypatch.setattr("otx.data.archives.cache_home", lambda: tmp_path_factory.getbasetemp() / "cache")
