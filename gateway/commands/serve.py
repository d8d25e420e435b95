import argparse
import os

from gateway.config import add_flags, load_settings
from gateway.supervisor import supervise


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    supervise(load_settings(arguments, os.environ))
