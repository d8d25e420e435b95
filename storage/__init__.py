"""The SQLite store: schema, writing, reading and upkeep."""
