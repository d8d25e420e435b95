"""Inference engines. `protocol.py` says what Pane needs of one, and each subpackage provides that for one engine."""
