"""SGLang. No other package knows its keys, routes or wording."""
