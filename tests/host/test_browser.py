"""The example host in a real Chromium. With OTX_SCREENSHOTS set to a folder, pictures of each step go there.

The tests share one server, one page and one trained model. Each leaves the server without a running job.
"""

import json
import os
import re
import shutil
import sqlite3
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import pytest

import otx
from otx.api.templates import find_template
from otx.data import load_dataset

playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
expect = playwright.expect

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
PATIENCE = 180_000  # milliseconds
DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 800}
TEMPLATE = "classification-convnext-atto"
ENDLESS = {"learning_parameters.num_iters": 1000, "learning_parameters.enable_early_stopping": False}
FACTS_OF_THE_RELEASE = ("dataset", "template", "created", "parameters", "schema", "score", "curves")
IS_ON_TOP = """element => {
    const { left, right, top, bottom } = element.getBoundingClientRect();
    return [top + 2, bottom - 2].every(y => element.contains(document.elementFromPoint((left + right) / 2, y)));
}"""
FILL = """values => Object.entries(values).forEach(([name, value]) => {
    const input = document.getElementById(name);
    input[input.type === "checkbox" ? "checked" : "value"] = value;
    input.dispatchEvent(new Event("input", { bubbles: true }));
})"""
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not on the PATH")
on_both_screens = pytest.mark.parametrize("screen", [DESKTOP, PHONE], ids=["desktop", "phone"])


@pytest.fixture(scope="module")
def page(server):
    faults = []
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])
        page = browser.new_context(viewport=DESKTOP, reduced_motion="reduce").new_page()
        page.set_default_timeout(PATIENCE)
        expect.set_options(timeout=PATIENCE)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: dialog.accept())
        own = (server.url, server.hub.url, "data:")
        page.context.on("request", lambda request: request.url.startswith(own) or faults.append(request.url))
        yield page
        browser.close()
    assert faults == []


@pytest.fixture(scope="module")
def trained(server, page):
    """A model whose second and last epoch is ruined by its learning rate, so that the first is kept."""
    open_form(page, server)
    type_in(page, {"learning_parameters.time_budget": "10m"})
    ruin = {"learning_parameters.learning_rate": 1, "learning_parameters.weight_averaging": False}
    extras = {"learning_parameters.evaluate_on_train": True, "algo_backend.enable_noisy_label_detection": True}
    train(page, server.quick | ruin | extras)
    return finished(page, server, "Done")


@pytest.fixture(scope="module")
def copies(server, trained):
    """Ten more models, with just the facts that the release stored. The newest comes last."""
    with closing(sqlite3.connect(server.folder / "otx-host.sqlite")) as database, database:
        (text,) = database.execute("SELECT facts FROM models WHERE id = ?", [trained]).fetchone()
        facts = {key: json.loads(text)[key] for key in FACTS_OF_THE_RELEASE}
        score = {"name": "Accuracy", "value": 0.9, "latency_ms": 3}
        quantized = [score, score | {"precision": "INT8 weights"}, score | {"precision": "FP16"}]
        rows = [facts] * 6 + [facts | {"score": None}] + [facts | {"int8": each} for each in quantized]
        ids = [database.execute("INSERT INTO models (facts) VALUES (?)", [json.dumps(row)]).lastrowid for row in rows]
        copy = "INSERT INTO files SELECT ?, kind, key, data FROM files WHERE model = ? AND kind = 'trained'"
        database.executemany(copy, [(model, trained) for model in ids])
    return ids


@pytest.fixture
def no_image(tmp_path):
    (tmp_path / "notes.png").write_text("no image")
    return tmp_path / "notes.png"


def screenshot(page, name):
    if folder := os.environ.get("OTX_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}-{page.viewport_size['width']}.png"))


def visit(page, server, screen=DESKTOP):
    """Loading the page is slow, so one that is up to date stays."""
    if page.viewport_size != screen:
        page.set_viewport_size(screen)
    if page.url != server.url or page.locator("#models > li").count() != len(server.ask("GET", "models")[1]):
        page.goto(server.url)


def field(page, name):
    return page.locator(f'[name="{name}"]')


def message_of(page, name):
    return page.locator(".field", has=field(page, name)).get_by_role("alert")


def choose(page, template):
    page.get_by_label("Template", exact=True).select_option(template)
    expect(field(page, "model.backbone")).to_have_value(find_template(template).default_settings().model.backbone)


def open_form(page, server, screen=DESKTOP):
    visit(page, server, screen)
    if (dataset := page.get_by_label("Dataset", exact=True)).input_value() != server.dataset:
        dataset.select_option(server.dataset)
    if page.get_by_label("Template", exact=True).input_value() != TEMPLATE:
        choose(page, TEMPLATE)
    page.locator("#reset-fields").dispatch_event("click")


def type_in(page, values):
    """Key by key, as a number input would drop the letters."""
    for name, text in values.items():
        if not field(page, name).is_visible():
            page.locator("details", has=field(page, name)).locator("summary").click()
        field(page, name).clear()
        field(page, name).press_sequentially(text)


def train(page, values):
    page.evaluate(FILL, values)
    with page.expect_response(re.compile("api/train$")):
        page.get_by_role("button", name="Train").click()
    expect(page.locator("#train")).to_have_text("Train")


def finished(page, server, status):
    """The model that the job made."""
    expect(page.locator("#job-status")).to_have_text(re.compile("Done|Failed|Cancelled"))
    job = server.ask("GET", "job")[1]
    assert page.locator("#job-status").inner_text() == status, job["error"]
    return job["model"]


def open_card(page, model):
    row = page.locator(f"#model-{model}")
    if row.get_by_role("button", name=re.compile("Open|Close")).inner_text() == "Open":
        row.get_by_role("button", name="Open").click()
    return row


def upload(page, path):
    expect(page.get_by_label("Try an image")).to_be_enabled()
    page.get_by_label("Try an image").set_input_files(path)


def assert_in_view(page, element):
    expect(element).to_be_in_viewport(ratio=0.99)
    assert element.evaluate(IS_ON_TOP)
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


def assert_points_at(page, name):
    expect(field(page, name)).to_be_focused()
    assert_in_view(page, field(page, name))
    assert_in_view(page, message_of(page, name))


def test_a_page_of_another_origin_cannot_start_work(server, page):
    before = server.ask("GET", "job")
    server.hub.files["/other.html"] = b"<!doctype html><p>Another origin"
    server.hub.may_send.set()
    page.goto(f"{server.hub.url}/other.html")
    page.set_content(f'<form method="post" action="{server.url}api/models/1/int8"><button>Go</button></form>')
    with page.expect_response(re.compile("int8")) as answer:
        page.get_by_role("button").click()
    assert (answer.value.status, server.ask("GET", "job")) == (403, before)


def test_only_templates_that_suit_the_dataset_are_offered(server, page):
    visit(page, server)
    template, dataset = (page.get_by_label(name, exact=True) for name in ("Template", "Dataset"))
    for name, tasks in {
        server.dataset: ["Classification"],
        "stripes": ["Anomaly classification", "Anomaly detection", "Anomaly segmentation"],
        "outlines": ["Instance segmentation", "Detection", "Rotated detection", "Segmentation"],
    }.items():
        dataset.select_option(name)
        expect(page.locator("#template-facts")).to_contain_text(f"{tasks[0]}. ")
        assert template.locator("optgroup").evaluate_all("groups => groups.map(({ label }) => label)") == tasks
        assert find_template(template.input_value()).is_default_for_task
    expect(template.locator('[value="detection-mmdet-atss"]')).to_have_count(1 if find_spec("mmdet") else 0)
    for task in ("detection", "rotated_detection", "segmentation"):
        assert len(load_dataset(server.data / "outlines", task=task)[0]) == 17
    dataset.select_option("void")
    expect(page.locator("#dataset-error")).to_contain_text("No labelled dataset")
    expect(template).to_be_disabled()
    expect(page.get_by_role("button", name="Train")).to_be_disabled()


@on_both_screens
def test_faults_stop_the_run_and_stand_uncovered_beside_their_fields(server, page, screen):
    open_form(page, server, screen)
    before = server.ask("GET", "job")
    faults = {
        "model.backbone": ("resnet19", "is not a timm model. Did you mean"),
        "model.pretrained_weights": ("../private", "outside the data folder"),
        "learning_parameters.time_budget": ("soon", "not a duration such as 90s"),
        "learning_parameters.input_size": ("banana", "such as 256x256"),
        "augmentation.min_zoom": ("3", "at most the maximum zoom"),
    }
    usual = {name: field(page, name).input_value() for name in faults}
    train(page, {name: text for name, (text, _) in faults.items()})
    for name, (_, message) in faults.items():
        expect(message_of(page, name)).to_contain_text(message)
    screenshot(page, "faults")
    assert_points_at(page, "model.backbone")
    train(page, {name: usual[name] for name in faults if name != "augmentation.min_zoom"})
    assert_points_at(page, "augmentation.min_zoom")
    expect(page.locator("#parameters").get_by_role("alert")).to_have_count(1)
    assert server.ask("GET", "job") == before
    type_in(page, {"augmentation.max_zoom": "4"})  # mending the other field ends the message too
    page.keyboard.press("Tab")
    expect(page.locator("#parameters").get_by_role("alert")).to_have_count(0)


def test_edits_outlast_a_change_of_template_and_the_page_says_which(server, page):
    open_form(page, server)
    type_in(page, {"learning_parameters.time_budget": "5m", "model.backbone": "resnet34"})
    choose(page, "classification-dinov2-small")
    expect(field(page, "learning_parameters.time_budget")).to_have_value("5m")
    notice = page.locator("#template-notice")
    expect(notice).to_have_text("Your changes are kept: Time budget. Not carried over to this template: Backbone.")
    screenshot(page, "edits")
    page.get_by_label("Template", exact=True).select_option(TEMPLATE)
    expect(field(page, "model.backbone")).to_have_value("resnet34")
    expect(page.locator("#parameters summary", has_text="1 changed")).to_have_count(2)
    page.get_by_role("button", name="Reset").click()
    expect(field(page, "model.backbone")).to_have_value(find_template(TEMPLATE).default_settings().model.backbone)
    expect(notice).to_be_hidden()


def test_a_failed_download_says_what_to_do_and_a_first_one_is_announced(server, page):
    import torch
    from safetensors.torch import save

    open_form(page, server)
    train(page, server.quick | {"model.pretrained_weights": "", "learning_parameters.time_budget": "0.01s"})
    assert finished(page, server, "Failed") is None
    error = page.locator("#job-error")
    expect(error).to_contain_text(re.compile("could not be downloaded.*“Pretrained weights”.*“Pretrained” turned off"))
    screenshot(page, "no-weights")

    path = f"/{re.search(r'timm/[a-z0-9_.]+', error.inner_text())[0]}/resolve/main/model.safetensors"
    server.hub.files[path] = save(torch.load(server.data / "tiny.pth"))
    server.hub.may_send.clear()
    train(page, {})
    expect(page.locator("#job-detail")).to_contain_text("Downloading model.safetensors of timm/test_resnet")
    expect(page.locator("#job-status")).to_have_text("Preparing the model…")
    expect(error).to_be_hidden()
    screenshot(page, "download")
    server.hub.may_send.set()
    assert finished(page, server, "Done")
    assert server.hub.downloads.count(path) == 1
    expect(page.locator("#job-detail")).to_contain_text("after epoch 1: its time budget of 0.01 s was used up")


def test_a_card_gives_the_kept_epoch_and_why_training_stopped(server, page, trained):
    visit(page, server)
    row = open_card(page, trained)
    (model,) = (each for each in server.ask("GET", "models")[1] if each["id"] == trained)
    (_, kept), (_, last) = model["curves"]["val/Accuracy"]
    assert last < kept == 1
    expect(row.locator(".score")).to_have_text("Accuracy 1 on validation")
    expect(row.locator("figcaption").first).to_have_text("Accuracy on validation1 at epoch 1, the kept one")
    expect(row).to_contain_text("after epoch 2: it reached the limit on epochs. The model is that of epoch 1.")


def test_a_card_shows_the_settings_in_which_10m_is_ten_minutes(server, page, trained):
    visit(page, server)
    settings = open_card(page, trained).locator("#settings")
    settings.get_by_text("Settings").click()
    expect(settings.locator("tr.chosen", has_text="Time budget")).to_have_text("Time budget600")
    expect(settings.locator("tr.chosen", has_text="Pretrained weights")).to_have_text("Pretrained weightstiny.pth")
    decay = find_template(TEMPLATE).default_settings().learning_parameters.weight_decay
    expect(settings.locator("tr:not(.chosen)", has_text="Weight decay")).to_have_text(f"Weight decay{decay:g}")
    screenshot(page, "settings")


@on_both_screens
def test_a_card_shows_training_scores_and_doubtful_labels(server, page, trained, screen):
    visit(page, server, screen)
    row = open_card(page, trained)
    expect(row.locator("figcaption").nth(1)).to_have_text(re.compile(r"Accuracy on training images0\.9\d+ at epoch 1"))
    expect(row.locator("#doubts td").first).to_have_text(server.mislabelled)
    expect(row.locator("#doubts tr").nth(1)).to_contain_text("青red one")
    row.locator("#doubts").scroll_into_view_if_needed()
    screenshot(page, "card")
    with page.expect_download() as download:
        row.get_by_role("link", name="The whole list").click()
    assert server.mislabelled in download.value.path().read_text(encoding="utf-8").splitlines()[1]


def test_a_model_links_to_its_report(server, page, trained):
    visit(page, server)
    page.goto(server.url + page.locator(f"#model-{trained}").get_by_role("link", name="Report").get_attribute("href"))
    expect(page.locator(".tiles div").first).to_contain_text("Accuracy1.000")
    expect(page.locator(".tiles")).to_have_css("display", "flex")  # the page's own policy would block its styles
    screenshot(page, "report")


@on_both_screens
def test_a_model_that_saw_no_defect_says_so_and_is_scored_on_the_test_part(server, page, screen):
    body = {"dataset": "good only", "template": "anomaly-classification-padim", "parameters": server.tiny}
    assert server.ask("POST", "train", body)[0] == 202
    visit(page, server, screen)
    expect(page.locator("#job-title")).to_contain_text("good only")
    row = page.locator(f"#model-{finished(page, server, 'Done')}")
    visit(page, server, screen)
    expect(row).to_contain_text("No defect was scored: good_passed")
    with page.expect_response(re.compile("/test$")):
        row.get_by_role("button", name="Test").click()
    expect(row).to_contain_text(re.compile(r"image_AUROC [\d.]+ on the test part"))
    expect(row.get_by_role("button", name="Test")).to_be_enabled()
    row.scroll_into_view_if_needed()
    assert_in_view(page, row.get_by_role("link", name="Test results"))
    screenshot(page, "tested")

    links = {name: row.get_by_role("link", name=name).get_attribute("href") for name in ("Report", "Test results")}
    for name, part, folder in (("Report", "validation", "train"), ("Test results", "test", "test")):
        page.goto(server.url + links[name])
        expect(page.locator(".facts")).to_contain_text(re.compile(f"good only, its {part} part.*Model \\d+", re.DOTALL))
        expect(page.locator(".unmeasured")).to_have_count(int(part == "validation"))
        expect(page.locator("section", has_text="Data warnings")).to_contain_text(f"{folder}/good/empty.png")
        assert page.evaluate("document.documentElement.scrollWidth") <= screen["width"]
        screenshot(page, f"{part}-report")
    mistakes = page.request.get(server.url + links["Test results"].replace("report.html", "mistakes.csv")).text()
    assert "test/good/flawed.png" in mistakes


def test_a_dataset_without_a_test_part_cannot_be_tested(server, page, trained):
    visit(page, server)
    aside = (server.data / server.dataset / "test").rename(server.folder / "aside")
    try:
        page.locator(f"#model-{trained}").get_by_role("button", name="Test").click()
        expect(page.locator("#job-error")).to_contain_text("has no test part")
    finally:
        aside.rename(server.data / server.dataset / "test")


def test_a_cancelled_run_is_kept_and_a_refusal_ends_with_the_run(server, page, trained):
    open_form(page, server)
    train(page, server.quick | ENDLESS)
    page.locator("#job-curves figure").first.locator("circle").nth(2).wait_for()
    expect(page.locator("#job-status")).to_contain_text("Training")
    assert_in_view(page, page.locator("#job-status"))
    assert 0 < page.locator("#progress").evaluate("bar => bar.value") < 100
    for button in (page.locator("#train"), page.locator(f"#model-{trained}").get_by_role("button", name="Delete")):
        expect(button).to_be_disabled()
        button.evaluate("button => { button.disabled = false; button.click(); }")  # as a tab that has not yet polled
    refusals = page.get_by_text("is still running")
    expect(refusals).to_have_count(2)
    screenshot(page, "training")
    page.get_by_role("button", name="Cancel").click()
    row = page.locator(f"#model-{finished(page, server, 'Cancelled')}")
    expect(refusals).to_have_count(0)
    expect(row).to_contain_text(re.compile("Accuracy 1 on validation.*Report.*it was cancelled"))
    row.get_by_role("button", name="Delete").click()
    expect(row).to_have_count(0)
    expect(page.locator("#job")).to_be_hidden()  # which said that the model is kept


@on_both_screens
def test_among_many_models_cards_and_errors_appear_in_view(server, page, copies, no_image, screen):
    visit(page, server, screen)
    for model in (copies[-1], copies[1]):
        open_card(page, model)
        assert_in_view(page, page.locator("#model-facts"))
    upload(page, no_image)
    expect(page.locator("#upload-error")).to_contain_text("notes.png: The upload cannot be read as an image")
    assert_in_view(page, page.locator("#upload-error"))
    screenshot(page, "many")

    row, data = page.locator(f"#model-{copies[-4]}"), server.data / server.dataset
    moved = data.rename(server.folder / "moved")
    try:
        row.get_by_role("button", name="Quantize").click()
        expect(row.get_by_role("alert")).to_contain_text("in the data folder")
    finally:
        moved.rename(data)
    assert_in_view(page, row.get_by_role("alert"))


def test_an_upload_s_error_stays_with_its_model(server, page, copies, no_image, tmp_path):
    visit(page, server)
    open_card(page, copies[0])
    (tmp_path / "huge.png").write_bytes(bytes(20_000_001))
    upload(page, tmp_path / "huge.png")
    expect(page.locator("#upload-error")).to_contain_text("at most 20 MB")
    open_card(page, copies[1])
    expect(page.locator("#upload-error")).to_be_hidden()

    held = []
    page.route("**/try", lambda route: held.append(route), times=1)
    with page.expect_request("**/try"):
        upload(page, no_image)
    open_card(page, copies[2])
    with page.expect_request_finished(lambda request: request.url.endswith("/try")):
        held[0].continue_()
    page.wait_for_event("requestfinished")  # the next poll, by which the page has read that answer
    expect(page.get_by_text("notes.png")).to_have_count(0)


def test_models_of_the_release_open_and_each_precision_has_its_name(server, page, copies, colours):
    visit(page, server)
    for model, precision in zip(copies[-3:], ("INT8", "INT8 weights", "FP16"), strict=True):
        expect(page.locator(f"#model-{model}").get_by_role("link")).to_have_text(f"Download {precision}")
        expect(page.locator(f"#model-{model}")).to_contain_text(f"{precision}: Accuracy 0.9, 3 ms")
    expect(open_card(page, copies[-4])).to_contain_text(re.compile("No validation score.*cancelled.*epoch 2, the last"))
    expect(open_card(page, copies[0]).locator("figcaption").first).to_contain_text("1 at epoch 1, the kept one")
    upload(page, colours / "test/青/0.png")
    expect(page.locator("#answer figcaption")).to_have_text([re.compile(r"^青 [01]\.\d\d"), "Saliency: 青"])
    expect(page.get_by_alt_text("Saliency: 青")).to_have_js_property("naturalWidth", 56)
    screenshot(page, "tried")


def test_a_quantized_model_survives_a_restart(server, page, trained, colours, tmp_path):
    visit(page, server)
    row = page.locator(f"#model-{trained}")
    row.get_by_role("button", name="Quantize").click()
    expect(row).to_contain_text("Download")
    page.get_by_role("button", name="Show the model").click()
    assert_in_view(page, row.locator("h3"))
    screenshot(page, "quantized")

    assert server.stop() == 0
    row.get_by_role("button", name="Delete").click()
    expect(page.get_by_text("The server does not answer")).to_have_count(2)
    assert_in_view(page, page.locator("#offline"))
    server.start()
    expect(page.get_by_text("The server does not answer")).to_have_count(0)

    page.reload()
    with page.expect_download() as download:
        row.get_by_role("link", name="Download").click()
    download.value.save_as(tmp_path / download.value.suggested_filename)
    model = otx.load(tmp_path / f"model-{trained}-int8.zip")
    metadata = model.spec.metadata
    expect(row).to_contain_text(re.compile(f"{metadata.precision}: Accuracy 1, .* Quantized: {metadata.recipe}"))
    assert (metadata.precision, model.predict(colours / "test/青/0.png")["annotations"][0]["label"]) == ("INT8", "青")
