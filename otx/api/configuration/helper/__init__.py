"""Making, converting and updating ConfigurableParameters."""

from otx.api.configuration.helper.convert import convert
from otx.api.configuration.helper.create import create
from otx.api.configuration.helper.substitute import substitute_values
from otx.api.configuration.helper.utils import config_to_bytes, ids_to_strings
from otx.api.configuration.helper.validate import validate

__all__ = ["config_to_bytes", "convert", "create", "ids_to_strings", "substitute_values", "validate"]
