"""The SQLite store: schema, writing, reading and upkeep. Knows nothing of HTTP or of vLLM."""
