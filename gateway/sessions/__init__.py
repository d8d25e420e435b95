"""Which earlier turn a request continues, and how a session's turns form a tree. Nothing here does I/O."""
