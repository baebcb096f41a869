"""Secrets, local paths and open ports stay on the machine."""

import ipaddress
import json
import re
import shutil
import sys
import tempfile
import zipfile
from dataclasses import replace

import psutil
import pytest

import otx
from otx.api.parameters import with_values
from otx.api.templates import installed_template
from otx.api.utils import secrets
from otx.exporting.formats.base import strip_paths
from otx.reports.page import write_page
from otx.reports.scoring import show_experiments
from otx.training.events import EpochResult
from tests.support import REPO, quick

KEY = "/wJalrXUtnFEMI7K7MDENG+bPxRfiCYEXAMPLEKEY=="


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        (f"AccountName=me;AccountKey={KEY};Suffix=net", "AccountName=me;AccountKey=***;Suffix=net"),
        ("Server=db;Password=open sesame;Database=runs", "Server=db;Password=***;Database=runs"),
        ("Driver={ODBC};Pwd={a;b};Uid=me", "Driver={ODBC};Pwd=***;Uid=me"),
        ("Endpoint=sb://bus/;SharedAccessKey=abc=", "Endpoint=sb://bus/;SharedAccessKey=***"),
        ("export DB='host=db password=sesame'", "export DB='host=db password=***'"),
        ("export HF_TOKEN=abc && DB_PASS='$A b' run", "export HF_TOKEN=*** && DB_PASS=*** run"),
        ("PASSWORD=$esame", "PASSWORD=***"),
        ('login --password "a b" --api-key=c --user me', "login --password *** --api-key=*** --user me"),
        ("docker login -u me -p sesame host", "docker login -u me -p *** host"),
        ("curl -u me:sesame -H 'Authorization: Bearer abc'", "curl -u me:*** -H 'Authorization: Bearer ***'"),
        ('{"api_key": "abc", "size": "3"}', '{"api_key": ***, "size": "3"}'),
        ("postgresql://me:se/same@db/runs", "postgresql://db/runs"),
        ("https_proxy=me:sesame@proxy:3128", "https_proxy=proxy:3128"),
        ("https://store/box?sv=1&sig=abc", "https://store/box"),
    ],
)
def test_secrets_in_connection_strings_and_shell_lines_are_hidden(text, kept):
    assert secrets.redacted(text) == kept
    assert secrets.holds_secret(text)
    assert not secrets.holds_secret(kept)


@pytest.mark.parametrize(
    "text",
    [
        'export HF_TOKEN=$MY_TOKEN DB_PASS="${db_pass}" API_KEY=$(cat ~/key) A_TOKEN="$(pass show "a b")"',
        "pip install git+https://me:${TOKEN}@host/repo",
        "export GOOGLE_APPLICATION_CREDENTIALS=$HOME/key.json TOKENIZERS_PARALLELISM=false DISABLE_TOKEN=1",
        "login --password-file keys.txt --secret-id mine --password-stdin --no-password host",
        "s3://runs/partition_key=3/weights.pth",
        "azureml:otx@latest docker://ubuntu:24.04@sha256:12ab http://host:80/a@b",
    ],
)
def test_what_only_points_to_a_secret_stays(text):
    assert secrets.redacted(text) == text
    assert not secrets.holds_secret(text)


def test_a_key_that_starts_with_a_slash_is_not_taken_for_a_path(monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", KEY)
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", "/etc/keys/mine.json")
    assert secrets.redacted(f"{KEY} in /etc/keys/mine.json") == "*** in /etc/keys/mine.json"


def test_a_run_on_one_machine_listens_on_loopback_alone(colours, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "for-many-nodes")
    addresses = set()

    def note_sockets(event):
        if isinstance(event, EpochResult) and event.epoch == 1:
            for process in psutil.Process().children(recursive=True):
                addresses.update(each.laddr for each in process.net_connections() if each.status == psutil.CONN_LISTEN)
            raise KeyboardInterrupt

    params = quick(num_iters=1000, enable_early_stopping=False)
    with pytest.raises(KeyboardInterrupt):
        otx.train(
            "ConvNeXt-Atto",
            train_data_roots=colours,
            output=tmp_path,
            processes=2,
            params=params,
            progress=note_sockets,
        )
    assert len(addresses) >= 2  # gloo in each rank
    assert [each for each in addresses if not ipaddress.ip_address(each.ip).is_loopback] == []


def local_paths_in(folder):
    """In any file of a folder, and of the archives there."""
    contents = {path.name: path.read_bytes() for path in folder.iterdir()}
    for path in folder.glob("*.zip"):
        with zipfile.ZipFile(path) as archive:
            contents |= {name: archive.read(name) for name in archive.namelist()}
    roots = "|".join(re.escape(f"{root}/") for root in (tempfile.gettempdir(), REPO, sys.prefix, folder.parent))
    return {name: found for name, content in contents.items() if (found := re.findall(roots.encode(), content))}


def test_exports_int8_models_and_packages_name_no_local_folder(colour_run, colour_export, colours, tmp_path):
    onnx = otx.export(load_weights=colour_run, export_type="onnx", output=tmp_path / "onnx")
    int8 = otx.optimize(load_weights=colour_export, train_data_roots=colours, output=tmp_path / "int8", max_drop=1)
    package = otx.deploy(load_weights=int8, output=tmp_path / "package")
    for result in (colour_export, onnx, int8, package):
        assert local_paths_in(result.output) == {}
        assert otx.load(result).spec.settings.model.pretrained_weights == "tiny.pth"


@pytest.mark.parametrize("export_type", ["onnx", "openvino"])
def test_the_torchscript_exporter_leaves_no_local_folder_either(colour_run, tmp_path, export_type):
    export = otx.export(load_weights=colour_run, export_type=export_type, opset=17, output=tmp_path)
    assert local_paths_in(export.output) == {}


def test_an_export_that_was_stored_with_its_paths_is_deployed_without_them(colour_export, tmp_path):
    old = shutil.copytree(colour_export.output, tmp_path / "old") / "openvino.xml"
    old.write_bytes(re.sub(rb"&quot;[^&]*tiny\.pth", b"&quot;/home/jane/tiny.pth", old.read_bytes()))
    assert otx.load(old).spec.settings.model.pretrained_weights == "/home/jane/tiny.pth"
    with zipfile.ZipFile(otx.deploy(load_weights=old, output=tmp_path / "package").weights) as archive:
        assert [name for name in archive.namelist() if b"jane" in archive.read(name)] == []


def test_a_borrowed_detectors_configuration_loses_its_paths_and_labels_keep_their_slashes(colour_export):
    model, template = otx.load(colour_export), installed_template("detection-mmdet-atss")
    values = {
        "model.config": "/home/jane/my configs/atss.json",
        "model.backbone": "C:\\Users\\jane\\net\\",
        "model.config_overrides": json.dumps({"init_cfg": {"checkpoint": "/home/jäne/a b.pth"}, "depth": 18}),
        "postprocessing.class_thresholds": "/m/01g317=0.5",
    }
    settings = with_values(template.default_settings(), values, "the test")
    metadata = replace(model.spec.metadata, architecture={"origin": [values["model.config"], ""]})
    metadata = strip_paths(replace(model.spec, settings=settings, metadata=metadata)).metadata
    assert "home" not in metadata.to_json()
    assert (metadata.parameters["model"]["config"], metadata.parameters["model"]["backbone"]) == ("atss.json", "net")
    assert json.loads(metadata.parameters["model"]["config_overrides"]) == {
        "init_cfg": {"checkpoint": "a b.pth"},
        "depth": 18,
    }
    assert "/m/01g317" in metadata.parameters["postprocessing"]["class_thresholds"]


def test_a_reports_data_warnings_name_no_local_folder(colours, tmp_path):
    data = shutil.copytree(colours, tmp_path / "Jane Doe" / "my photos")
    shutil.rmtree(data / "val" / "grün")
    run = otx.train(
        "ConvNeXt-Atto", train_data_roots=data, output=tmp_path / "Jane Doe" / "run", params=quick(num_iters=1)
    )
    page = (run.output / "report.html").read_text(encoding="utf-8")
    assert ">my photos</td>" in page
    assert "Doe" not in page + (run.output / "mistakes.csv").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("note", "shown"),
    [
        ("{}/Jane Doe/run/last.pth: cannot be written. See {}/job/part-1.", "last.pth: cannot be written. See part-1."),
        ("OSError(2, '{}/gone away/a.png') and/or 3 / 4", "OSError(2, &#39;a.png&#39;) and/or 3 / 4"),
        ("In C:\\Users\\jane\\a.png, ../../jane/b.json or /elsewhere/jane/c.png", "In a.png, b.json or c.png"),
        (
            "/m/01g317 is in val/cat/0.png at https://host/a/b.html",
            "/m/01g317 is in val/cat/0.png at https://host/a/b.html",
        ),
    ],
)
def test_a_trials_note_names_no_local_folder(tmp_path, note, shown):
    (tmp_path / "Jane Doe").mkdir()
    trial = {"number": 0, "state": "failed", "score": None, "seconds": 1, "params": {}}
    trial["note"] = note.replace("{}", str(tmp_path))
    search = {"trials": [trial], "best_trial": 0, "seconds": 1, "budget_seconds": 1}
    write_page(tmp_path / "page.html", "train", "", {}, {}, show_experiments({"hpo": search, "main_metric": "F1"}))
    assert f">{shown}</td>" in (tmp_path / "page.html").read_text(encoding="utf-8")
