"""Times as the commands' flags take them."""

import argparse
from datetime import datetime


def moment(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        try:
            return datetime.fromisoformat(text).timestamp()
        except ValueError:
            raise argparse.ArgumentTypeError(f"{text!r} is neither a Unix time nor an ISO 8601 one") from None
