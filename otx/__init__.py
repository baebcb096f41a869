"""From a folder of labelled images to a small, fast model on an edge device."""

import logging
import os

__version__ = "0.1.0"

# These libraries report usage unless told not to, and read the switch when they are imported.
for _switch in ("OPENVINO_TELEMETRY_OPTOUT", "ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY"):
    os.environ.setdefault(_switch, "1")

logging.getLogger(__name__).addHandler(logging.NullHandler())
