"""The routes of the reading process."""

from gateway.api import bulk, feed, inspection, monitoring, numerics, reads, report

# `reads` comes last: any path under /sessions/ can be taken for a session's id.
ROUTES = [
    *monitoring.ROUTES,
    *feed.ROUTES,
    *bulk.ROUTES,
    *numerics.ROUTES,
    *report.ROUTES,
    *inspection.ROUTES,
    *reads.ROUTES,
]
