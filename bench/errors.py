class BenchError(Exception):
    """A run cannot give honest figures; the message says why."""
