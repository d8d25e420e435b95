"""Instruments that watch a process from inside and outside."""
