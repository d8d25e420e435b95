"""The process that reads the store, and the trainer's routes that it serves."""
