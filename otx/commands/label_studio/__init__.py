"""The model backend for Label Studio. It is a host like any other, and reaches models only through the entity API."""
