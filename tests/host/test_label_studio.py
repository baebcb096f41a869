"""The model backend in a real Label Studio, which `tox -e label-studio` starts."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, redirect_stdout
from io import StringIO
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import requests
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import otx
from otx.api.entities.annotation import Annotation
from otx.api.entities.label import Domain, LabelEntity
from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.entities.model import ModelEntity
from otx.api.entities.scored_label import ScoredLabel
from otx.api.entities.shapes.keypoints import Keypoint, Keypoints
from otx.api.entities.task_type import TaskType
from otx.api.entities.train_parameters import TrainParameters
from otx.api.errors import InputError
from otx.api.templates import find_template
from otx.commands.label_studio import tasks as host
from otx.commands.label_studio.client import Client
from otx.data import load_dataset
from otx.data.label_studio import BRUSH, CHOICES, KEYPOINTS, POLYGON, RECTANGLE, LabelConfig, read_shape
from otx.data.loading import check_data
from otx.experiments.labelling import with_shapes
from otx.runtime.geometry import masks
from otx.runtime.media.images import write_picture
from otx.runtime.records import truth_entries
from otx.testing.datasets import write_coco
from tests.support import OTX, SHARED, as_words, needs_shared, quick, read_json, tiny_backbone, tiny_sam

URL, TOKEN = os.environ.get("OTX_LABEL_STUDIO"), "a-token-only-for-tests"
in_label_studio = pytest.mark.skipif(not URL, reason="left to `tox -e label-studio`")
NAMES = {"name": "label", "toName": "image"}


def call(method, path, status=(200, 201), **options):
    response = requests.request(method, f"{URL}/api/{path}", headers={"Authorization": f"Token {TOKEN}"}, **options)
    assert response.status_code in status, response.text[:2000]
    return response.json()


@contextmanager
def serving(folder, *words, token=TOKEN, port=0):
    (folder / "token").write_text(token)
    line = [*OTX, "serve", "--label-studio", URL, "--label-studio-token-file", "token", "-o", "out", "--port", port]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(list(map(str, [*line, *words])), stderr=log, cwd=folder)
    server = SimpleNamespace(log=(folder / "log").read_text)

    def wait_for(pattern):
        for _ in range(3000):
            if found := re.search(pattern, server.log()):
                return found
            assert process.poll() is None, server.log()
            time.sleep(0.1)
        pytest.fail(server.log())

    try:
        server.wait_for, server.port = wait_for, wait_for(r"Serving at .*:(\d+)/")[1]
        yield server
    finally:
        process.terminate()
        assert process.wait(120) == 0


def create_project(config, files):
    """Its number, and its tasks' numbers in the order of the files."""
    number = call("POST", "projects", json={"title": "A test", "label_config": config})["id"]
    for start in range(0, len(files), 50):
        uploads = {file.name: (file.name, file.read_bytes()) for file in files[start : start + 50]}
        call("POST", f"projects/{number}/import", files=uploads)
    tasks = call("GET", f"projects/{number}/export?exportType=JSON&download_all_tasks=true")
    by_name = {task["file_upload"].partition("-")[2]: task["id"] for task in tasks}
    return number, [by_name[file.name] for file in files]


def connect(server, project, status=(201,), **options):
    url = f"http://127.0.0.1:{server.port}/label-studio"
    return call("POST", "ml", status, json={"project": project, "url": url, "title": "otx", **options})


def submit(config, task, item, labels):
    record = {"width": item.width, "height": item.height, "annotations": truth_entries(item, labels)}
    call("POST", f"tasks/{task}/annotations", json={"result": config.write_prediction(record, "")["result"]})


def open_task(task):
    """The predictions that opening it brings."""
    return call("GET", f"tasks/{task}")["predictions"]


def load_items(root, task, folder):
    """A dataset's training items, each with a file whose name is its own."""
    data = check_data(root, task)
    items = data.subsets["train"]
    for number, item in enumerate(items):
        write_picture(folder / "images" / f"{number}.png", item.source.read())
    return items, data.report()["labels"], [folder / "images" / f"{number}.png" for number in range(len(items))]


def test_the_client_asks_no_other_address():
    client = Client("http://127.0.0.1:1", TOKEN)
    for address in ("http://127.0.0.1:2/a.jpg", "//localhost:1/a.jpg", "s3://bucket/a.jpg", "file:///a.jpg"):
        with pytest.raises(InputError, match="not served by Label Studio"):
            client.fetch(address)


def test_sam_answers_prompts_without_training(colours, tmp_path):
    prompts = {"items": [{"image": "0.png", "annotations": [{"bbox": [5, 5, 20, 20], "label": "spot"}]}]}
    (tmp_path / "prompts.json").write_text(json.dumps(prompts))
    options = {"input": colours / "test/grün/0.png", "prompts": tmp_path / "prompts.json", "output": tmp_path / "out"}
    (item,) = read_json(otx.predict("prompting-sam2-tiny", params=tiny_sam() | {"model.input_scale": 128}, **options))[
        "items"
    ]
    assert [(entry["label"], entry["segmentation"]["size"]) for entry in item["annotations"]] == [("spot", [40, 56])]


def test_a_host_clicks_on_untrained_sam_as_a_file_does(colours):
    schema = LabelSchemaEntity.from_labels([label := LabelEntity("spot", Domain.VISUAL_PROMPTING)])
    task = host.open_task(find_template("prompting-sam2-tiny"), schema, None, tiny_sam() | {"model.input_scale": 128})
    clicks = Keypoints(0, 0, 1, 1, [Keypoint("on", 0.25, 0.5), Keypoint("off", 0.75, 0.25, 0)])
    image = (colours / "test/grün/0.png").read_bytes()
    (found,) = host.infer(task, image, [Annotation(clicks, [ScoredLabel(label)])])["annotations"]
    prompt = {"points": [[14, 20]], "background_points": [[42, 10]]}
    assert (
        found["segmentation"] == task.loaded_model().predict(image, prompts=[prompt])["annotations"][0]["segmentation"]
    )


def test_cached_features_give_the_same_model_and_are_not_computed_again(colours, tmp_path):
    dataset, schema = load_dataset(colours)

    def train(cache):
        params = tiny_backbone() | {"learning_parameters.num_iters": 2, "learning_parameters.head_steps": 5}
        params |= {"learning_parameters.mixed_precision": False}
        task, curves = host.open_task(find_template("ResNet-18"), schema, None, params), []
        options = TrainParameters(update_curves=lambda _, values: curves.append(values), feature_cache=cache)
        task.train(dataset, ModelEntity(dataset, task.task_environment.get_model_configuration()), options)
        return [values["train/loss"] for values in curves], {
            file: file.stat().st_ino for file in tmp_path.rglob("*.pt")
        }

    (plain, _), (first, files), (second, files_after) = train(None), train(tmp_path), train(tmp_path)
    assert first == second == pytest.approx(plain, rel=1e-3)
    assert len(files) >= len(dataset) and files_after == files


@in_label_studio
def test_it_learns_choices_and_keeps_its_model_through_a_failure_and_a_restart(colours, tmp_path):
    items, labels, files = load_items(colours, TaskType.CLASSIFICATION, tmp_path)
    config, words = LabelConfig(CHOICES, labels, NAMES), ("ResNet-18", *as_words(tiny_backbone()))
    project, tasks = create_project(config.to_xml().decode(), files)
    for each in call("GET", "token/"):  # a user has one personal token at a time
        requests.post(f"{URL}/api/token/blacklist/", {"refresh": each["token"]}).raise_for_status()
    token = call("POST", "token/")["token"]
    (tmp_path / "secret").write_text("the-backends-own-secret")
    with serving(tmp_path, *words, token="a-token-of-nobody") as server:
        assert "Check_its_address_and_its_token" in str(connect(server, project, (400,)))
    with serving(tmp_path, "--token-file", "secret", *words, token=token) as server:
        assert "authentication" in str(connect(server, project, (400,)))
        login = {"auth_method": "BASIC_AUTH", "basic_auth_user": "otx", "basic_auth_pass": "the-backends-own-secret"}
        backend = connect(server, project, **login)["id"]
        assert open_task(tasks[0]) == []
        for number in (number for number in range(len(items)) if number % 7):
            submit(config, tasks[number], items[number], labels)
        requests.post(f"{URL}/api/ml/{backend}/train", headers={"Authorization": f"Token {TOKEN}"}).raise_for_status()
        server.wait_for("after 18 annotations")
        assert [open_task(task)[0]["result"][0]["value"]["choices"] for task in tasks[::7]] == [[x] for x in labels]
        version = call("GET", f"ml/{backend}")["model_version"]
        (data,) = tmp_path.glob("out/*/data")
        better = otx.train(train_data_roots=data, params=quick(), output=tmp_path / "better")
        assert otx.load(better).predict(files[0])["annotations"][0]["label"] == labels[0]

        for image in tmp_path.glob("out/*/data/images/*"):
            image.write_text("damaged")
        requests.post(f"{URL}/api/ml/{backend}/train", headers={"Authorization": f"Token {TOKEN}"}).raise_for_status()
        server.wait_for("keeps its model. The data cannot be used")
        assert token not in server.log()
    with serving(tmp_path, "--token-file", "secret", *words, port=server.port):
        assert open_task(tasks[1])[0]["model_version"] == version
    (workspace,) = (tmp_path / "out").iterdir()
    assert otx.runs(workspace)[-1]["run_id"] == version
    assert not any(token.encode() in file.read_bytes() for file in workspace.rglob("*") if file.is_file())
    exported = otx.export(load_weights=workspace, output=tmp_path / "exported")
    assert otx.load(exported).predict(files[0])["annotations"][0]["label"] == labels[0]


@in_label_studio
@pytest.mark.parametrize(
    ("tag", "template", "task"),
    [
        (RECTANGLE, "rotated-resnet18", TaskType.ROTATED_DETECTION),
        (POLYGON, "instance-resnet18", TaskType.INSTANCE_SEGMENTATION),
        (BRUSH, "segmentation-resnet18", TaskType.INSTANCE_SEGMENTATION),
    ],
)
def test_each_kind_of_shape_is_learned_and_answered(tag, template, task, tmp_path):
    write_coco(tmp_path / "bars")
    items, labels, files = load_items(tmp_path / "bars", task, tmp_path)
    config = LabelConfig(tag, labels, NAMES)
    project, tasks = create_project(config.to_xml().decode(), files)
    for number in range(1, len(items)):
        submit(config, tasks[number], items[number], labels)
    with serving(tmp_path, template, *as_words(tiny_backbone() | {"learning_parameters.head_steps": 100})) as server:
        connect(server, project)
        server.wait_for("answers with|keeps its model")
        regions = open_task(tasks[0])[0]["result"]
        unfit = create_project(LabelConfig(CHOICES, labels, NAMES).to_xml().decode(), files[:1])[0]
        assert "model_cannot_answer_Choices" in str(connect(server, unfit, (400,)))
    size, shapes = (items[0].height, items[0].width), [read_shape("", region) for region in regions]
    found = masks.union([shape.mask or masks.from_polygons([shape.points()], *size) for shape in shapes])
    model = otx.load(next((tmp_path / "out").iterdir()))
    entries = with_shapes(model.predict(files[0]), model.labels)["annotations"]
    meant = masks.union([each.get("segmentation") or masks.from_polygons([each["polygon"]], *size) for each in entries])
    assert masks.shared_area(found, meant) > 0.8 * masks.area(masks.union([found, meant])) > 0


@in_label_studio
def test_keypoints_are_learned_and_answered_under_their_box(tmp_path):
    subprocess.run([sys.executable, "-m", "otx.testing.datasets", "keypoint_detection", tmp_path / "dials"], check=True)
    items, labels, files = load_items(tmp_path / "dials", TaskType.KEYPOINT_DETECTION, tmp_path)
    names = items[0].truth.keypoints[0].skeleton.names
    config = LabelConfig(RECTANGLE, labels, NAMES, points=LabelConfig(KEYPOINTS, names, NAMES | {"name": "point"}))
    project, tasks = create_project(config.to_xml().decode(), files)
    for number in range(1, len(items)):
        submit(config, tasks[number], items[number], labels)
    with serving(tmp_path, "keypoints-convnext-atto") as server:
        connect(server, project)
        server.wait_for("answers with|keeps its model")
        box, *points = open_task(tasks[0])[0]["result"][: 1 + len(names)]
    assert [(each["parentID"], each["value"]["keypointlabels"]) for each in points] == [(box["id"], [x]) for x in names]
    found = np.array([[each["value"]["x"], each["value"]["y"]] for each in points]) * (items[0].width, items[0].height)
    meant = otx.load(next((tmp_path / "out").iterdir())).predict(files[0]).keypoints[0]
    np.testing.assert_allclose(found / 100, meant[:, :2], atol=0.1)


@in_label_studio
def test_a_click_or_a_box_gives_sams_mask(tmp_path):
    rows, columns = np.mgrid[:200, :300]
    disc = np.hypot(columns - 210, rows - 80) < 40
    write_picture(tmp_path / "disc.png", np.where(disc[..., None], [200, 30, 30], 230).astype(np.uint8))
    controls = (
        ("BrushLabels", "mask", ""),
        ("KeyPointLabels", "click", 'smart="true"'),
        (RECTANGLE, "box", 'smart="true"'),
    )
    tags = (
        f'<{tag} name="{name}" toName="image" {more}><Label value="a"/><Label value="disc"/></{tag}>'
        for tag, name, more in controls
    )
    project, (task,) = create_project(
        f'<View><Image name="image" value="$image"/>{"".join(tags)}</View>', [tmp_path / "disc.png"]
    )
    prompts = {
        "keypointlabels": {"x": 70, "y": 40, "width": 1},
        "rectanglelabels": {"x": 55, "y": 18, "width": 30, "height": 44},
    }
    with serving(tmp_path) as server:
        backend = connect(server, project, is_interactive=True)["id"]
        for kind, value in prompts.items():
            region = {"type": kind, "value": value | {kind: ["disc"]}, "original_width": 300, "original_height": 200}
            answer = call(
                "POST", f"ml/{backend}/interactive-annotating", json={"task": task, "context": {"result": [region]}}
            )
            (found,) = answer["data"]["result"]
            assert (found["from_name"], found["value"]["brushlabels"]) == ("mask", ["disc"])
            assert (masks.decode(read_shape("", found).mask) ^ disc).sum() < 0.1 * disc.sum()


@in_label_studio
def test_prelabels_are_imported_and_its_export_is_read(colour_export, colours, tmp_path):
    otx.predict(load_weights=colour_export, input=colours / "test", annotation_format="label_studio", output=tmp_path)
    folder, served = tmp_path / "label_studio", Path(os.environ["OTX_LABEL_STUDIO_FILES"], "images")
    shutil.copytree(folder / "images", served, dirs_exist_ok=True)
    project, _ = create_project((folder / "label_config.xml").read_text(encoding="utf-8"), [])
    call("POST", "storages/localfiles", json={"project": project, "path": str(served)})
    call("POST", f"projects/{project}/import", json=read_json(folder / "tasks.json"))
    for task in call("GET", f"projects/{project}/export?exportType=JSON&download_all_tasks=true")[1:]:
        assert Client(URL, TOKEN).fetch(task["data"]["image"]).startswith(b"\x89PNG")
        call("POST", f"tasks/{task['id']}/annotations", json={"result": open_task(task["id"])[0]["result"]})
    (folder / "project.json").write_text(json.dumps(call("GET", f"projects/{project}/export?exportType=JSON")))
    data = check_data(folder)
    labels = [data.report()["labels"][item.truth.labels[0]] for item in data.subsets["train"]]
    assert labels == [item.name.split("/")[1] for item in data.subsets["train"]] and len(labels) == 5


def measure_ap50(items, labels, predictions):
    """By pycocotools, on the regions that Label Studio has stored."""
    truth, found = COCO(), []
    rows = [(number, entry) for number, item in enumerate(items) for entry in truth_entries(item, labels)]
    truth.dataset = {
        "info": {},
        "images": [{"id": number} for number in range(len(items))],
        "categories": [{"id": number} for number in range(len(labels))],
        "annotations": [
            entry | {"id": row, "image_id": number, "category_id": labels.index(entry["label"]), "area": 1}
            for row, (number, entry) in enumerate(rows, 1)
        ],
    }
    for number, region in ((number, region) for number, own in enumerate(predictions) for region in own["result"]):
        (label,), (x1, y1, x2, y2) = region["value"]["rectanglelabels"], read_shape("", region).box
        box = {"bbox": [x1, y1, x2 - x1, y2 - y1], "score": region["score"]}
        found.append({"image_id": number, "category_id": labels.index(label)} | box)
    with redirect_stdout(StringIO()):
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(found), "bbox")
        evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    return evaluation.stats[1]


def find_drawn_boxes(project, task):
    """Those of the editor's canvas, as x, y, width and height in per cent of it."""
    from playwright.sync_api import sync_playwright

    script = """() => (window.Htx?.annotationStore.selected?.regions ?? []).filter(each => each.shapeRef).map(each => {
        const rectangle = each.shapeRef.findOne?.("Rect") ?? each.shapeRef;  // without its caption
        const box = rectangle.getClientRect({ skipStroke: true }), stage = rectangle.getStage();
        return [box.x / stage.width(), box.y / stage.height(), box.width / stage.width(), box.height / stage.height()];
    })"""
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"]).new_page()
        page.goto(f"{URL}/user/login/")
        page.fill("#email", "a@example.com")
        page.fill("#password", "only-for-tests")
        page.click("button[type=submit]")
        page.goto(f"{URL}/projects/{project}/data?task={task}")
        page.wait_for_function(f"({script})().some(box => box[2] > 0)", timeout=90_000)
        return 100 * np.array(page.evaluate(script))


@in_label_studio
@needs_shared
def test_forty_labels_on_chess_lead_to_good_suggestions_in_the_editor(tmp_path, record_property):
    data = check_data(SHARED / "data/chess")
    labels, items = data.report()["labels"], {Path(item.name).name: item for item in data.subsets["train"]}
    with otx.select(SHARED / "data/chess/images/train", count=40, output=tmp_path / "picked").open(
        encoding="utf-8-sig"
    ) as file:
        picked = [row["image"] for row in csv.DictReader(file)]
    names, config = picked + sorted(items.keys() - picked), LabelConfig(RECTANGLE, labels, NAMES)
    project, tasks = create_project(config.to_xml().decode(), [Path(items[name].source.path) for name in names])
    with serving(tmp_path) as server:
        connect(server, project)
        for count in (10, 20, 30, 40):
            for number in range(count - 10, count):
                submit(config, tasks[number], items[names[number]], labels)
            server.wait_for(f"after {count} annotations")
        predictions = [open_task(task)[0] for task in tasks[40:]]
        drawn = find_drawn_boxes(project, tasks[40])
    record_property("seconds", re.findall(r"trained for (\S+) s", server.log()))
    record_property("AP50", ap50 := measure_ap50([items[name] for name in names[40:]], labels, predictions))
    expected = [[region["value"][key] for key in ("x", "y", "width", "height")] for region in predictions[0]["result"]]
    np.testing.assert_allclose(np.sort(drawn, 0), np.sort(expected, 0), atol=0.5)
    assert ap50 >= 0.85
