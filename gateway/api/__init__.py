"""The trainer's routes. Those that read the store run in a process of their own."""
