"""Checking a whole set of parameters."""

from otx.api.configuration.configurable_parameters import ParameterGroup
from otx.api.configuration.leaves import assigned


def validate(config: ParameterGroup) -> bool:
    """Return True, or raise as assigning the faulty value would."""
    for name in config.parameters:
        assigned(name, config.get_metadata(name), getattr(config, name))
    return all(validate(getattr(config, name)) for name in config.groups)
