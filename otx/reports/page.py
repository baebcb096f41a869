"""Writing a page: one file, without scripts, that asks the network for nothing and names no local folder."""

import base64
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from datetime import datetime
from functools import cache
from numbers import Integral, Real
from pathlib import Path

import jinja2

from otx.api import __version__
from otx.api.utils.secrets import without_local_paths
from otx.reports.elements import MOST_ROWS, Section, overall
from otx.runtime.files import write_bytes
from otx.runtime.output import Output

logger = logging.getLogger(__name__)

_LONGEST_TEXT = 240


@contextmanager
def reporting(folder: Path, command: str, held: Output | None = None) -> Iterator[tuple[Path, Path]]:
    """Where to write the page and its mistakes. `held` is the command's output, if it still holds the folder.

    The command's results are saved by now, so a failure here is only a warning.
    """
    try:
        with nullcontext(held) if held else Output(folder, command, force=True) as output:
            if not held:
                output.keep(output.manifest.hashes)
            names = "report.html", "mistakes.csv"
            if not all(map(output.may_write, names)):  # several commands may share a folder
                names = f"report_{command}.html", f"mistakes_{command}.csv"
            page, mistakes = map(output.path, names)
            try:
                yield page, mistakes
            finally:
                if not page.exists():
                    mistakes.unlink(missing_ok=True)
        logger.info("Wrote %s.", folder / page.name)
    except Exception as error:
        logger.warning("%s: the results are saved, but no report (%s: %s).", folder, type(error).__name__, error)
        logger.debug("The report failed here:", exc_info=True)


def write_page(
    path: Path,
    command: str,
    title: str,
    metrics: Mapping[str, float],
    facts: Mapping[str, object],
    sections: Sequence[Section],
    interval: Sequence[float] | None = None,
    unmeasured: Sequence[str] = (),
) -> None:
    """`interval` is the 95% interval of the first of `metrics`. `unmeasured` stands above them."""
    facts = {**facts, "Written": f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}, by otx {__version__}"}
    sections = [section for section in sections if any(section.elements)]
    head = {"command": command, "title": title, "facts": facts, "unmeasured": unmeasured}
    text = _load_template().render(head, metrics=overall(metrics), interval=interval, sections=sections)
    write_bytes(path, text.encode(errors="backslashreplace"))


@cache
def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent, encoding="utf-8"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "shown": _format_value,
        "prose": without_local_paths,
        "kind": lambda element: type(element).__name__,
        "base64": lambda content: base64.b64encode(content).decode(),
    }
    return environment.get_template("page.html", globals={"most_rows": MOST_ROWS})


def _format_value(value: object) -> str:
    if value is None or (isinstance(value, Real) and math.isnan(value)):
        return "\N{EN DASH}"
    if isinstance(value, Real):
        return f"{value:,}" if isinstance(value, Integral) else f"{value:z,.3f}"
    text = without_local_paths(str(value))  # before it is cut, which would leave a path's start
    return text if len(text) <= _LONGEST_TEXT else f"{text[: _LONGEST_TEXT // 2]}…{text[-_LONGEST_TEXT // 2 :]}"
