"""The seconds that OpenVINO's own queue takes for a number of blank tensors: MODEL COUNT"""

import sys
import time

import openvino

network = openvino.Core().read_model(sys.argv[1])
network.reshape([1, *list(network.input().partial_shape)[1:]])
options = {"PERFORMANCE_HINT": "THROUGHPUT", "INFERENCE_PRECISION_HINT": "f32"}
queue = openvino.AsyncInferQueue(openvino.compile_model(network, "CPU", options))
for request in queue:
    request.get_input_tensor().data[:] = 0
    request.infer()
began = time.perf_counter()
for _ in range(int(sys.argv[2])):
    queue.start_async()
queue.wait_all()
print(time.perf_counter() - began)
