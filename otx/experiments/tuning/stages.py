"""The state file of a stage that comes before the training proper: a search, or the folds.

It is replaced whole, so a kill or an upload never catches it half written.
"""

import hashlib
import json
import logging
from collections.abc import Mapping
from pathlib import Path

from otx.api import __version__
from otx.api.errors import InputError
from otx.api.parameters import Dataclass, declared
from otx.api.utils.values import JsonObject
from otx.experiments.settings import read_stored_json
from otx.runtime.files import write_json

logger = logging.getLogger(__name__)

SEARCH_FILE, FOLDS_FILE = Path("hpo/study.json"), Path("cross_validation/metrics.json")
SPACE_FILE = "hpo_config.yaml"
FORMAT_VERSION = 1
DEFAULT_TIME_RATIO = 4.0


def hash_config(settings: Dataclass, *others: object) -> str:
    """Of all that a stage's results depend on."""
    # Only what differs from the dataclass, so that a parameter of a later release changes no stamp.
    changed = {
        name: leaf.value
        for name, leaf in declared(settings).items()
        if leaf.affects != "NONE" and leaf.value != leaf.default
    }
    changed.pop("learning_parameters.effort", None)  # it counts through the values that it scales
    return hashlib.sha256(json.dumps([changed, *others], sort_keys=True).encode()).hexdigest()


def read_stage(path: Path, stamp: str | None = None) -> JsonObject:
    """Empty if the stage has not begun."""
    state = read_stored_json(path, FORMAT_VERSION, "Remove its folder to do that stage again.", ["stamp"])
    stored, release = state.pop("stamp", stamp), state.pop("otx_version", None)
    if stamp not in (None, stored) and release != __version__:  # it may derive other values from the same settings
        logger.warning("%s was begun by an earlier release. The rest is trained by the rules of this one.", path)
    elif stamp not in (None, stored):
        raise InputError(
            f"{path}: was made with other settings or data. Resume with those, or remove its folder to start it anew."
        )
    return state


def write_stage(path: Path, stamp: str, state: Mapping[str, object]) -> None:
    write_json(path, {"format_version": FORMAT_VERSION, "otx_version": __version__, "stamp": stamp, **state})
