"""HTTP itself: the client that calls workers, the server under the relay, and how a route is declared."""
