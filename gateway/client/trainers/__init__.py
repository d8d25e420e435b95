"""Plug-ins for trainers. Each imports its trainer, so this package imports none of them."""
