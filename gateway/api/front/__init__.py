"""One address for all shards. It answers the trainer from the shards' own routes, and keeps no rollout."""
