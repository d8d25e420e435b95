"""A stand-in for vLLM that answers in its exact shapes and costs almost nothing to run."""
