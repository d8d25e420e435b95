"""Exact tokens: the next prompt is the last one, plus what was sampled, plus a bridge rendered by the worker."""
