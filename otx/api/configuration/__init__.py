"""Hyper-parameters as OTX 1.6 presents them: a tree of checked values that describes itself to a GUI."""

import sys

from otx.api.configuration import helper
from otx.api.configuration.configurable_parameters import ConfigurableParameters

cfg_helper = sys.modules[f"{__name__}.cfg_helper"] = helper

__all__ = ["ConfigurableParameters", "cfg_helper", "helper"]
