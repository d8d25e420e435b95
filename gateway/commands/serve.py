"""`pane serve`: the gateway, or several shards of it."""

import argparse
import os

from gateway.config import add_flags, load_settings
from gateway.shards import check_shard_count, supervise_shards
from gateway.supervisor import supervise


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    settings = load_settings(arguments, os.environ)
    check_shard_count(settings)
    if settings.shards > 1:
        supervise_shards(settings)
    else:
        supervise(settings)
