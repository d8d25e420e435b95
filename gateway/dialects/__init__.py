"""The APIs that harnesses speak. Each is translated to and from chat completions, which is all that the rest knows."""
