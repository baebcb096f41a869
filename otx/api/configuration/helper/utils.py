"""Parameters as plain text and bytes."""

import json

from otx.api.configuration.configurable_parameters import ParameterGroup
from otx.api.configuration.helper.layouts import convert
from otx.api.entities.id import ID
from otx.api.utils.values import JsonObject


def config_to_bytes(config: ParameterGroup) -> bytes:
    """Every value with its metadata, as JSON."""
    return json.dumps(convert(config, dict, enum_to_str=True, id_to_str=True), indent=4).encode()


def ids_to_strings(config_dict: JsonObject) -> JsonObject:
    """Turn each ID into plain text, in place, and return the dict."""
    for key, value in config_dict.items():
        if isinstance(value, ID):
            config_dict[key] = str(value)
        elif isinstance(value, dict):
            ids_to_strings(value)
    return config_dict
