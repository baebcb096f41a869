"""Loading exports, and running their graphs in OpenVINO or ONNX Runtime."""
