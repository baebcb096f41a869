"""report.html and mistakes.csv, for `train`, `eval` and `optimize`."""
