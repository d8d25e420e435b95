"""What the page, `pane show` and `pane export` read. These routes are internal, and may change with any release."""

from gateway.api.page import files, sessions, token_text

ROUTES = [*files.ROUTES, *sessions.ROUTES, *token_text.ROUTES]
