"""Export, INT8 quantization and the deployment package."""
