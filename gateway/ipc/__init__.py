"""Typed calls between the gateway's processes, and the sockets and shared memory that carry them."""
