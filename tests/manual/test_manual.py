"""Every block of the manual is parsed, and the README's are run. `tox -e docs` runs those of every page."""

import ast
import json
import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest
import yaml

from docs import parameters
from otx.api.errors import InputError
from otx.api.parameters import declared, with_values
from otx.api.templates import installed_templates
from otx.cli.parsing import Parser
from tests.manual import props
from tests.manual.pages import BLOCK, PAGES, SHELL, Block, blocks, run
from tests.support import REPO

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@cache
def all_settings():
    return [template.default_settings() for template in installed_templates()]


def check_command(command, *words):
    arguments = Parser(command).arguments(words)
    if values := arguments.get("params"):
        for settings in all_settings():
            with suppress(InputError):
                return with_values(settings, values, "the manual")
        if "--extra-code-directory" not in words:
            raise InputError(f"No template takes {values}.")
    return None


def check(block):
    if block.language in SHELL and not block.file:
        for words in block.commands():
            if Path(words[0]).name == "otx":
                end = next((place for place, word in enumerate(words) if word in ("|", ">", "&")), None)
                check_command(*words[1:end])
    elif block.language == "python":
        for node in ast.walk(ast.parse(block.text)):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("otx"):
                exec(ast.unparse(node), {})
    elif block.language in ("json", "yaml"):
        (json.loads if block.language == "json" else yaml.safe_load)(block.text)


@each_page
def test_blocks_parse(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    props.write_region("region.png")  # its parameter reads the file
    found = blocks(page)
    assert 2 * len(found) == page.read_text(encoding="utf-8").count("```")
    for block in found:
        try:
            check(block)
        except Exception as error:
            pytest.fail(f"{block.place}: {error!r}")


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("sh", "cd x && otx train --train-data-root photos"),
        ("sh", "otx train \\\n params --learning_parameters.num_iters 0"),
        ("python", "from otx.data import load_datasets"),
    ],
)
def test_a_wrong_block_is_noticed(language, text):
    with pytest.raises((InputError, ImportError)):
        check(Block("", language, text, None, None, None))


@each_page
def test_blocks_run(page, colours, tmp_path, monkeypatch):
    if page.name != "README.md" and not os.environ.get("OTX_WHOLE_MANUAL"):
        pytest.skip("left to `tox -e docs`")
    monkeypatch.chdir(tmp_path)
    props.shrink_templates(monkeypatch)
    namespace = {"__name__": __name__}
    for block in blocks(page):
        if not block.excuse:
            if block.language in (*SHELL, "python", "yaml"):
                props.provide(block.text, colours)
            run(block, namespace)


def prose(page):
    return BLOCK.sub(lambda match: f"]({match['picture']})" * bool(match["picture"]), page.read_text(encoding="utf-8"))


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", prose(target))
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], path


def test_the_readme_lists_every_page():
    readme = prose(REPO / "README.md")
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(REPO).as_posix()})" not in readme] == []


@each_page
def test_parameters_in_the_text_exist(page):
    known = {name for settings in all_settings() for name in declared(settings)}
    groups = "|".join({name.partition(".")[0] for name in known})
    named = set(re.findall(rf"`((?:{groups})\.[a-z_.]+)[ `]", prose(page)))
    files = {"model.bin", "model.onnx", "model.py", "model.safetensors", "dataset.py"}
    assert named - known - files == set()


def test_the_tables_have_every_parameter():
    tables = parameters.reference()
    names = {name for settings in all_settings() for name in declared(settings)}
    assert [name for name in names if f"`{name}`" not in tables and f"`{name.partition('.')[2]}`" not in tables] == []
