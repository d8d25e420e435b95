"""`pane serve`: the gateway, or several shards of it."""

import argparse
import logging
import os

from gateway.runtime.logs import configure_logging
from gateway.runtime.settings import add_flags, load_settings, misspelt_variables
from gateway.runtime.shards import check_shard_count, supervise_shards
from gateway.runtime.supervisor import supervise

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    settings = load_settings(arguments, os.environ)
    configure_logging("shards" if settings.shards > 1 else "supervisor", settings)
    for variable, meant in misspelt_variables(os.environ):
        log.warning("%s is not a setting and has no effect; did you mean %s?", variable, meant)
    check_shard_count(settings)
    if settings.shards > 1:
        supervise_shards(settings)
    else:
        supervise(settings)
