"""Pure functions from recorded turns to what a trainer consumes."""
