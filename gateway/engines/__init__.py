"""Everything that is particular to vLLM: what to ask it, and how to read what it answers."""
