"""A /metrics page as large as that of a vLLM server that has been at work for a while."""

import itertools
import re
from pathlib import Path

_CAPTURED = Path(__file__).resolve().parents[2] / "tests/fixtures/vllm/metrics.txt"
_PAGE_BYTES = 70_000
_BUCKET = b'vllm:request_latency_seconds_bucket{engine="0",le="%d.0",model_name="smol"} 241.0\n'


def metrics_page(kv_tokens: int) -> bytes:
    """The captured page lacks the histograms' buckets, which are most of a real one, so buckets are the padding."""
    page = re.sub(rb'(?<=kv_cache_size_tokens=")\d+', b"%d" % kv_tokens, _CAPTURED.read_bytes())
    page += b"process_start_time_seconds 1.7e+09\n"
    bounds = itertools.count()
    while len(page) < _PAGE_BYTES:
        page += _BUCKET % next(bounds)
    return page
