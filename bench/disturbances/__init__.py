"""Hostile and oversized neighbours, which run in a process of their own beside a benchmark's ordinary load."""
