"""Runs Pane beside other gateways on a canned upstream: `python -m bench`."""
