"""The processes of a gateway: its settings, the supervisor and its children, shards and logs."""
