"""openvino-model-api on a folder, through its asynchronous queue and writing nothing: MODEL FOLDER"""

import sys
from pathlib import Path

import cv2
from model_api.adapters import OpenvinoAdapter, create_core
from model_api.models import Model

options = {"PERFORMANCE_HINT": "THROUGHPUT", "INFERENCE_PRECISION_HINT": "f32"}
model = Model.create_model(
    OpenvinoAdapter(create_core(), sys.argv[1], device="CPU", plugin_config=options), preload=True
)
files, answered = sorted(Path(sys.argv[2]).iterdir()), []
model.set_callback(lambda result, name: answered.append(name))
for file in files:
    model.infer_async(cv2.imread(str(file), cv2.IMREAD_COLOR_RGB), file.name)
model.await_all()
assert len(answered) == len(files)
