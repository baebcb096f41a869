import pytest

from otx.api import plugins
from tests.support import as_words, quick


@pytest.fixture
def train(cli, colours):
    """`otx train` on the colours with a tiny network."""

    def run(*words, template="ConvNeXt-Atto", **learning):
        return cli("train", template, "--train-data-roots", colours, *words, *as_words(quick(**learning)))

    return run


@pytest.fixture(autouse=True)
def no_plugin_stays(monkeypatch):
    monkeypatch.setattr(plugins, "_added", [])
