"""Making, converting and updating ConfigurableParameters."""

from otx.api.configuration.helper.layouts import convert, create, substitute_values, validate
from otx.api.configuration.helper.utils import config_to_bytes, ids_to_strings

__all__ = ["config_to_bytes", "convert", "create", "ids_to_strings", "substitute_values", "validate"]
