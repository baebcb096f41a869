import ast
import io
import sqlite3
import subprocess
from contextlib import closing

import PIL.Image
import pytest

from tests.host.conftest import SERVER
from tests.support import REPO


def training(server, **changes):
    return {"dataset": server.dataset, "template": "classification-convnext-atto", "parameters": server.quick} | changes


@pytest.fixture(autouse=True)
def nothing_starts(server):
    before = server.ask("GET", "job")
    yield
    assert server.ask("GET", "job") == before


def assert_refused(answer, status, phrase):
    assert (answer[0], phrase in answer[1]["detail"]) == (status, True), answer


def test_the_host_uses_only_the_public_api():
    nodes = [node for file in REPO.glob("examples/host/*.py") for node in ast.walk(ast.parse(file.read_bytes()))]
    names = {
        f"{node.module}.{alias.name}" for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names
    }
    names |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    assert {name for name in names if name.startswith("otx") and not name.startswith("otx.api.")} == {
        "otx",
        "otx.data.load_dataset",
    }


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://other.example"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "other.example"},
    ],
)
def test_other_origins_start_nothing(server, headers):
    phrase = "only as 127.0.0.1" if "Host" in headers else "other origins"
    assert_refused(server.ask("POST", "train", training(server), **headers), 403, phrase)
    assert_refused(server.ask("GET", "models/1/int8", **headers), 403, phrase)


def test_paths_outside_the_data_folder_are_refused(server):
    assert server.ask("GET", "choices")[1]["datasets"] == [server.dataset, "good only", "outlines", "stripes", "void"]
    for path in ("../private", str(server.folder / "private"), "link", "link/train", "a\0b"):
        weights = training(server, parameters={"model.pretrained_weights": path})
        region = {"template": "anomaly-classification-padim", "parameters": {"postprocessing.region_mask": path}}
        for route, body in (
            ("check", {"dataset": path}),
            ("train", training(server, dataset=path)),
            ("train", weights),
            ("train", training(server, **region)),
            ("check-form", region),
        ):
            assert_refused(server.ask("POST", route, body), 403, "outside the data folder")
    both = f"{server.dataset},{server.folder / 'private'}"  # otx itself would read that as two roots
    assert_refused(server.ask("POST", "train", training(server, dataset=both)), 404, "There is no")
    for path in ("private", "../private", f"local-dir:{server.folder}"):
        body = training(server, parameters={"model.backbone": path})
        assert_refused(server.ask("POST", "train", body), 403, "a name, not a path")
    template = str(REPO / "templates/classification-convnext-atto/template.yaml")
    assert_refused(server.ask("POST", "train", training(server, template=template)), 404, "no template")


@pytest.mark.parametrize(
    ("name", "value", "phrase"),
    [
        ("num_iters", 0, "must be from 1 to 1000"),
        ("num_iters", "many", "many"),
        ("speed", 1, "no parameter"),
    ],
)
def test_bad_parameters_are_named(server, name, value, phrase):
    body = training(server, parameters={f"learning_parameters.{name}": value})
    assert_refused(server.ask("POST", "train", body), 400, phrase)


def test_oversized_uploads_and_other_files_are_refused(server, colours):
    PIL.Image.new("1", (8000, 8000)).save(huge := io.BytesIO(), "PNG")
    picture = (colours / "test/青/0.png").read_bytes()
    for content, status, phrase in [
        (bytes(20_100_000), 413, "20.1 MB"),
        (huge.getvalue(), 413, "50 megapixels"),
        (b"<svg/>", 415, "cannot be read as an image"),
        (picture[:200], 415, "cannot be read as an image"),
        (b"", 415, "cannot be read as an image"),
        (iter([picture]), 411, "Content-Length"),
        (picture, 404, "no model 999"),
    ]:
        assert_refused(server.ask("POST", "models/999/try", content), status, phrase)


def test_a_foreign_database_is_left_alone(server, tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "other.sqlite")) as database:
        database.execute("CREATE TABLE notes (text)")
    before = path.read_bytes()
    done = subprocess.run([*SERVER, server.data, "--port", "0", "--database", path], capture_output=True, text=True)
    assert (done.returncode, "Give another --database" in done.stderr, path.read_bytes()) == (2, True, before)


def test_a_deprecated_template_is_not_offered_but_still_opens(server):
    offered = {template["id"] for template in server.ask("GET", "choices")[1]["templates"]}
    assert "classification-convnext-atto" in offered and "classification-resnet18" not in offered
    assert server.ask("GET", "templates/classification-resnet18/form")[0] == 200
