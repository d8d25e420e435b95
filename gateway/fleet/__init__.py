"""The workers: reaching them, watching their health, and choosing one for a request."""
