"""What the page, `pane show` and `pane status` read. These routes are internal, and may change with any release."""

from gateway.api.page import files, sessions, spelling

ROUTES = [*files.ROUTES, *sessions.ROUTES, *spelling.ROUTES]
