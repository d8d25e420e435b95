"""The workers: watching their health, choosing one for a request, and pausing them for new weights."""
