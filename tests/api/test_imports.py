import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

from otx.api.errors import InputError
from otx.api.utils.importing import get_impl_class


def modules_loaded_by(code):
    script = f"{code}\nimport sys; print(*sys.modules)"
    root = Path(__file__).parents[2]
    return set(subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True).split())


def test_no_module_imports_torch():
    loaded = modules_loaded_by(
        "import importlib, pkgutil, otx.api\n"
        "for module in pkgutil.walk_packages(otx.api.__path__, 'otx.api.'): importlib.import_module(module.name)"
    )
    assert "otx.api.usecases.tasks.interfaces.training_interface" in loaded
    assert "torch" not in loaded


def test_the_modules_form_no_circle_even_for_type_checking():
    graph = pytest.importorskip("grimp").build_graph("otx", cache_dir=None)
    # The top level only names the commands, which it imports on first use.
    modules = {name for name in graph.find_descendants("otx") if not name.startswith("otx.algorithms.anomaly.")}
    graphlib.TopologicalSorter({name: graph.find_modules_directly_imported_by(name) for name in modules}).prepare()


def test_listing_templates_imports_nothing_heavy():
    loaded = modules_loaded_by("from otx.api.templates import installed_templates; installed_templates()")
    assert not loaded & {"numpy", "cv2", "otx.algorithms"}


def test_entities_and_metrics_load_opencv_only_when_they_need_it():
    assert "cv2" not in modules_loaded_by("import otx.api.entities.image, otx.api.usecases.evaluation.metrics_helper")


def test_classes_are_found_by_dotted_path():
    assert get_impl_class("pathlib.Path") is Path
    with pytest.raises(InputError, match="does not name a class"):
        get_impl_class("Path")
