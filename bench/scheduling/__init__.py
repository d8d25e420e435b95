"""Compares ways to place rollouts on workers, in a simulation."""
