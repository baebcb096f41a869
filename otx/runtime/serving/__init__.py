"""A model over HTTP, for `otx serve` and a package's serve.py."""
