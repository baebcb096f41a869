"""Text in any script as pixels, from the fonts that the machine has. Nothing is downloaded."""

import logging
import os
import unicodedata
from functools import cache, lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from anyascii import anyascii
from PIL import Image, ImageDraw, ImageFont

from otx.runtime.items import Array

logger = logging.getLogger(__name__)

_BUILT_IN = ""  # stands for Pillow's own font, which has little beyond ASCII
_PREFERRED = ("dejavusans", "notosans-regular", "arial", "segoeui", "notosanscjk-regular", "arial unicode", "msyh")
_IN_NO_FONT = "\U0010fffe"
_TRIAL_SIZE = 16


@lru_cache(maxsize=2048)
def render_text(text: str, size: int) -> Array:
    """One line of text, as the opacity of each pixel. Letters that no font has are spelled in Latin ones."""
    runs = [(_load_font(file, size), "".join(letters)) for file, letters in groupby(_transliterate(text), _font_file)]
    widths = [font.getlength(run) for font, run in runs]
    line = Image.new("L", (max(1, int(np.ceil(sum(widths)))), round(1.35 * size)))
    for left, (font, run) in zip(np.cumsum([0, *widths]), runs, strict=False):
        ImageDraw.Draw(line).text((left, round(1.04 * size)), run, 255, font, anchor="ls")
    return np.asarray(line)


@lru_cache(maxsize=2048)
def _transliterate(text: str) -> str:
    letters = [
        " " if unicodedata.category(each) in ("Cc", "Cs") else each for each in unicodedata.normalize("NFC", text)
    ]
    spelled = "".join(each if _font_file(each) is not None else anyascii(each) or "?" for each in letters)
    if spelled != "".join(letters):
        logger.warning("No installed font has the letters of '%s', so it is drawn as '%s'.", text, spelled)
    return spelled


@lru_cache(maxsize=8192)
def _font_file(letter: str) -> str | None:
    """The first font that draws something other than its sign for a missing letter."""
    for file in (*_find_installed_fonts(), _BUILT_IN):
        try:
            font = _load_font(file, _TRIAL_SIZE)
            if letter.isspace() or bytes(font.getmask(letter)) != bytes(font.getmask(_IN_NO_FONT)):
                return file
        except OSError:  # damaged, or a bitmap font of another size
            continue
    return None


@lru_cache(maxsize=16)
def _load_font(file: str, size: int) -> Any:
    return ImageFont.load_default(size) if file == _BUILT_IN else ImageFont.truetype(file, size)


@cache
def _find_installed_fonts() -> list[str]:
    """Plain upright faces first."""
    folders = ["/usr/share/fonts", "/usr/local/share/fonts", "~/.local/share/fonts", "~/.fonts"]
    folders += ["/System/Library/Fonts", "/Library/Fonts", "~/Library/Fonts", os.environ.get("WINDIR", "") + "/Fonts"]
    walked = (step for folder in map(os.path.expanduser, folders) for step in os.walk(folder))
    files = [Path(top, name) for top, _, names in walked for name in names]

    def rank(file: Path) -> tuple[int, bool, str]:
        stem = file.stem.lower()
        styled = any(word in stem for word in ("bold", "italic", "oblique", "light", "thin", "serif", "mono", "last"))
        return (*_PREFERRED, stem).index(stem), styled, stem

    return [str(file) for file in sorted(files, key=rank) if file.suffix.lower() in (".ttf", ".otf", ".ttc")]
