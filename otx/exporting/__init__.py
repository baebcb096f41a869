"""Export, INT8 quantization and the deployment package.

It is not called `otx.export`, since importing it would then replace that function.
"""
