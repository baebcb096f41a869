import pytest

import otx
from tests.support import quick
from tests.training import odd_tasks


@pytest.fixture
def train(colours, tmp_path):
    def run(template="ConvNeXt-Atto", name="run", flags=None, **learning):
        template = odd_tasks.template_for(template, tmp_path) if isinstance(template, type) else template
        return otx.train(
            template, train_data_roots=colours, output=tmp_path / name, params=quick(**learning), **flags or {}
        )

    return run
