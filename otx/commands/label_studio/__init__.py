"""The model backend for Label Studio, which drives otx through its public functions."""
