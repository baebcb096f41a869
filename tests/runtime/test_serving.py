"""Real servers on loopback: `otx serve`, and a package's serve.py without torch."""

import base64
import csv
import http.client
import io
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import requests
import uvicorn
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

import otx
from otx.runtime.records import AnswerTable, count_labels
from otx.runtime.serving import app
from otx.testing.bench import ISOLATED, Bench, unpack_package
from tests.support import OTX, in_whole_contract, read_json
from tests.test_contract import quick_parameters

TOKEN = "sixteen-or-more-letters"
CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@contextmanager
def running(*line, **options):
    with subprocess.Popen([*map(str, line), "--port", "0"], stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            found = re.fullmatch(r"Serving at (http://127\.0\.0\.1:(\d+))/\n", said := process.stderr.readline())
            assert found, said + process.stderr.read()
            yield SimpleNamespace(url=found[1], port=int(found[2]), process=process)
        finally:
            process.kill()


@contextmanager
def in_process(model):
    with ThreadPoolExecutor(2) as threads, socket.create_server(("127.0.0.1", 0)) as listener:
        routes = app.create_app(app.Service(model, threads, 4).make_routes(), None, "127.0.0.1")
        threads.submit((own := uvicorn.Server(uvicorn.Config(routes, log_config=None))).run, [listener])
        try:
            yield SimpleNamespace(url=f"http://127.0.0.1:{listener.getsockname()[1]}")
        finally:
            own.should_exit = True


@pytest.fixture(scope="module")
def server(colour_export):
    with running(*OTX, "serve", "--load-weights", colour_export.output, "--max-queue", 4) as started:
        yield started


@pytest.fixture(scope="module")
def packaged(colour_export, tmp_path_factory):
    folder = unpack_package(otx.deploy(load_weights=colour_export, output=tmp_path_factory.mktemp("served")).weights)
    (folder / "token.txt").write_text(f"{TOKEN}\r\n", encoding="utf-8-sig")  # as Notepad saves it
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "OTX_"))}
    with running(*ISOLATED, "serve.py", "--token-file", "token.txt", cwd=folder, env=environment) as started:
        yield started


@pytest.fixture
def blue(colours):
    return (colours / "test/青/0.png").read_bytes()


def post(server, content=None, headers=None, **params):
    return requests.post(f"{server.url}/predict", content, params=params, headers=headers, timeout=60)


def metric(server, name, **labels):
    families = text_string_to_metric_families(requests.get(f"{server.url}/metrics", timeout=60).text)
    return sum(each.value for family in families for each in family.samples if each[:2] == (name, labels))


def begin_upload(server, length):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    connection.putrequest("POST", "/predict")
    connection.putheader("Content-Length", length)
    connection.endheaders()
    return connection


def wait_for_queue(server, length):
    for _ in range(3000):
        if metric(server, "otx_queue") == length:
            return
        time.sleep(0.02)
    pytest.fail(f"The queue never held {length} requests.")


def encoded(image, kind):
    image.save(content := io.BytesIO(), kind)
    return content.getvalue()


def test_answers_are_those_of_predict_alone_or_at_once(server, packaged, colour_export, colours, tmp_path):
    images = shutil.copytree(colours / "test", tmp_path / "images")
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, (1100, 1300, 3), np.uint8))
    photo.save(images / "large.jpg")  # which is decoded at a reduced size
    expected = read_json(otx.predict(load_weights=colour_export, input=images, threshold=0, output=tmp_path / "out"))

    def ask(item, target=server):
        files = {"file": (item["image"], (images / item["image"]).read_bytes())}
        options = {"params": {"threshold": 0}, "headers": {"Authorization": f"Bearer {TOKEN}"}, "timeout": 60}
        answer = requests.post(f"{target.url}/predict", files=files, **options).json()
        del answer["counts"]
        return answer

    with ThreadPoolExecutor(3) as clients:
        assert list(clients.map(ask, expected["items"])) == expected["items"]
    assert [ask(item, packaged) for item in expected["items"]] == expected["items"]


@pytest.mark.parametrize(
    "template",
    [
        "segmentation-resnet18",
        "action-classification-resnet18",
        "prompting-sam2-tiny",
        *map(in_whole_contract, ["instance-resnet18", "anomaly-segmentation-patchcore", "action-detection-resnet18"]),
    ],
)
def test_masks_videos_and_prompts(template, tmp_path):
    bench = Bench(template, quick_parameters(template) | {"learning_parameters.num_iters": 1}, tmp_path)
    folder, file, params = bench.predict(bench.run), min(bench.images.iterdir()), {"threshold": 0}
    expected = [item for item in read_json(folder / "predictions.json")["items"] if item["image"] == file.name]
    with in_process(otx.load(bench.run)) as own_server:
        assert post(own_server, file.read_bytes(), prompts="[{").status_code == 400
        if bench.pipeline.needs_prompts:
            assert "needs prompts" in post(own_server, file.read_bytes()).text
            params["prompts"] = json.dumps(read_json(tmp_path / "prompts.json")["items"][0]["annotations"])
        assert post(own_server, b"no image", **params).status_code == 400
        answer = requests.post(
            f"{own_server.url}/predict", params=params, files={"file": (file.name, file.read_bytes())}
        ).json()
    for own, item in zip(answer.get("items", [answer]), expected, strict=True):
        assert own.keys() == {*item, "counts"}
        assert [each["score"] for each in own["annotations"]] == pytest.approx(
            [each["score"] for each in item["annotations"]],
            abs=1e-4,  # torch's batches differ in the last digits
        )
        if "mask" in item:
            mask = base64.b64decode(own["mask"].removeprefix("data:image/png;base64,"))
            assert mask == (folder / item["mask"]).read_bytes()


def test_new_fields_of_a_result_reach_the_answer_and_the_table(colour_export, blue, tmp_path):
    model = otx.load(colour_export)

    class Marked(type(model.pipeline)):
        def record(self, item, found):
            return super().record(item, found) | {"is_marked": True}

    model.spec = replace(model.spec, pipeline=Marked(**vars(model.pipeline)))
    with in_process(model) as own_server:
        assert post(own_server, blue).json()["is_marked"] is True
    (table := AnswerTable(model.labels, True)).add(model.predict(blue))
    table.write(tmp_path / "a.csv", [])
    assert rows_of(tmp_path / "a.csv")[0]["is_marked"] == "True"


def test_the_other_routes(server, blue):
    before = metric(server, "otx_requests_total", status="200")
    assert post(server, blue).json()["counts"] == {"grün": 0, "red one": 0, "青": 1}
    assert metric(server, "otx_requests_total", status="200") == before + 1
    health, model, schema = (
        requests.get(f"{server.url}/{name}").json() for name in ("health", "model", "openapi.json")
    )
    assert (health, model["labels"]) == ({"status": "ready"}, ["grün", "red one", "青"])
    assert model["thresholds"] == dict.fromkeys(model["labels"], 0.5)
    assert "multipart/form-data" in schema["paths"]["/predict"]["post"]["requestBody"]["content"]
    assert requests.get(f"{server.url}/docs").status_code == 404  # it would load scripts from the internet


def test_bad_requests_get_their_cause_and_the_server_goes_on(server, blue, colours):
    form, path = {"Content-Type": "multipart/form-data; boundary=x"}, colours / "test/青/0.png"
    for response, status, cause in [
        (post(server, b""), 400, "empty"),
        (post(server, blue[:200]), 400, "truncated"),
        (post(server, str(path).encode()), 400, "not in one of the formats"),
        (post(server, f"{server.url}/health"), 400, "not in one of the formats"),
        (post(server, blue, form), 400, "multipart"),
        (requests.post(f"{server.url}/predict", files={"photo": blue}), 400, "no file called `file`"),
        (requests.post(f"{server.url}/predict", files=[("file", blue)] * 2), 400, "Too many files"),
        (post(server, blue, threshold="nan"), 400, "from 0 to 1"),
        (post(server, blue, treshold=0.5), 400, "no option 'treshold'"),
        (post(server, blue, prompts="[]"), 400, "Only a visual prompting model"),
        (post(server, encoded(Image.new("1", (9000, 8000)), "PNG")), 413, "64 megapixels"),
        (post(server, (bytes(1 << 20) for _ in range(66))), 413, "64 MB"),  # without a stated length
        (post(server, blue, {"Host": "elsewhere.example"}), 403, "--token-file"),
    ]:
        assert (response.status_code, cause in response.json()["detail"]) == (status, True), response.text
    with closing(begin_upload(server, 1 << 40)) as connection:
        assert connection.getresponse().status == 413
    assert post(server, blue).ok


def test_spoiled_files_are_answered_or_refused(colour_export, colours):
    random, image, statuses = np.random.default_rng(0), Image.open(colours / "test/青/0.png"), set()
    with in_process(otx.load(colour_export)) as own_server:
        for kind in ["JPEG", "PNG", "BMP", "WEBP", "GIF", "TIFF"] * 8:
            content = np.frombuffer(encoded(image, kind), np.uint8).copy()
            content[random.integers(0, 120, 3)] = random.integers(0, 256, 3)
            statuses.add(post(own_server, content.tobytes()).status_code)
    assert {200, 400} <= statuses <= {200, 400, 413}


def test_a_full_queue_gives_503_and_empties_when_its_clients_leave(server, blue):
    stalled = [begin_upload(server, 100) for _ in range(4)]
    wait_for_queue(server, 4)
    refused = post(server, blue)
    assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
    for connection in stalled:
        connection.close()
    wait_for_queue(server, 0)
    assert post(server, blue).ok


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_finishes_the_requests_under_way(colour_export, blue, number):
    with running(*OTX, "serve", "--load-weights", colour_export.output) as own:
        with closing(begin_upload(own, len(blue))) as connection:
            wait_for_queue(own, 1)
            own.process.send_signal(number)
            with pytest.raises(requests.ConnectionError):
                wait_for_queue(own, 0)  # until it takes no new requests
            connection.send(blue)
            assert json.load(connection.getresponse())["counts"]["青"] == 1
        assert (own.process.wait(60), own.process.stderr.read()) == (0, "")


def test_the_token_guards_all_that_comes_from_the_model(packaged, blue):
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer ü"}):
        assert post(packaged, blue, headers).status_code == 401
    statuses = [requests.get(f"{packaged.url}/{name}").status_code for name in ("model", "metrics", "health")]
    assert statuses == [401, 401, 200]
    assert post(packaged, blue, {"Authorization": f"Bearer {TOKEN}", "Host": "line-3.example"}).ok


def test_an_unsafe_or_taken_address_is_refused_before_the_model_is_read(cli, tmp_path):
    words = ("serve", "--load-weights", "absent.xml", "--port", 0)
    cli(*words, "--host", "0.0.0.0").assert_refused("--token-file")
    (tmp_path / "short").write_text("secret")
    (tmp_path / "wide").write_text(TOKEN, encoding="utf-16")
    for name, cause in {"short": "16 or more", "wide": "UTF-8", "absent": "cannot be read"}.items():
        cli(*words, "--token-file", name).assert_refused(name, cause)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cli(*words[:-1], taken.getsockname()[1]).assert_refused("Choose another")
    cli(*words).assert_refused("absent.xml")


@pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not on the PATH")
def test_the_page_shows_the_answer_to_a_dropped_or_chosen_image(packaged, colours, blue):
    playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
    drop = """([bytes, name]) => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
        document.getElementById("drop").dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
    }"""
    faults = []
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])
        page = browser.new_page(viewport={"width": 390, "height": 800})
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: request.url.startswith((packaged.url, "data:")) or faults.append(request))

        def expect_answer(text):
            playwright.expect(page.get_by_role("status")).to_contain_text(text, timeout=60_000)

        page.goto(packaged.url)
        page.evaluate(drop, [list(blue), "a.png"])
        expect_answer("Enter the server's token")
        page.get_by_label("Token").fill(TOKEN)
        page.evaluate(drop, [list(blue), "<i>a.png"])
        expect_answer("青: 1")
        page.wait_for_function("document.getElementById('picture').naturalWidth > 0")
        assert "<i>a.png" in page.locator("#json").text_content()
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        page.set_input_files("#file", colours / "test/grün/0.png")
        expect_answer("grün: 1")
        page.evaluate(drop, [list(b"no image"), "a.png"])
        expect_answer("Cannot read the image")
        assert page.locator("#picture").is_hidden()
        browser.close()
    assert faults == []


def rows_of(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_the_table_has_a_row_for_each_image(colour_export, colours, cli, tmp_path):
    images = shutil.copytree(colours / "test", tmp_path / "images")
    (images / "broken.jpg").write_bytes(b"no image")
    words = ("predict", "--load-weights", colour_export.output, "-o", "out", "--csv", "-i")
    assert cli(*words, images).status == 0
    *rows, broken = rows_of(tmp_path / "out/predictions.csv")
    items = read_json(tmp_path / "out/predictions.json")["items"]
    assert [(row["image"], row["label"]) for row in rows] == [(each["image"], each["image"][:-6]) for each in items]
    assert float(rows[0]["score"]) == pytest.approx(items[0]["annotations"][0]["score"], abs=1e-4)
    assert list(filter(None, broken.values())) == ["broken.jpg"]
    cli(*words, "rtsp://127.0.0.1:1/a").assert_refused("predictions.jsonl")


def test_counts_include_zeros_and_labels_stay_text(tmp_path):
    labels, box = ["=1+1", "nut"], {"bbox": [0, 0, 1, 1]}
    table = AnswerTable(labels, False)
    table.add({"image": "@a.jpg", "width": 9, "height": 9, "annotations": [{"label": "nut"} | box] * 2})
    table.add({"image": "b.mp4", "width": 9, "height": 9, "annotations": [], "frame": 0})
    table.write(tmp_path / "a.csv", [])
    assert rows_of(tmp_path / "a.csv") == [
        {"image": "'@a.jpg", "'=1+1": "0", "nut": "2", "frame": ""},
        {"image": "b.mp4", "'=1+1": "0", "nut": "0", "frame": "0"},
    ]
    verdict_and_regions = [{"label": "nut"}, {"label": "nut"} | box, {"label": "nut"} | box]
    assert count_labels({"annotations": verdict_and_regions}, labels) == {"=1+1": 0, "nut": 2}
    assert count_labels({"annotations": [], "mask": np.zeros((2, 3), np.uint8)}, labels) == {"=1+1": 6, "nut": 0}
