from pathlib import Path

import pytest


@pytest.fixture
def golden():
    """The folder of files that the real OTX 1.6.5 wrote."""
    folder = Path(__file__).parents[3] / "shared" / "compat" / "golden"
    if not folder.is_dir():
        pytest.skip("the reference output of OTX 1.6.5 is not in ../shared/compat/golden")
    return folder
