"""ONNX and OpenVINO export, and INT8 quantization."""
