"""The logprob check's figures as metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics

from gateway.training.gaps import Gaps
from gateway.training.logprob_check import Report

MAX_WORKERS = 256  # further workers share the label "other"
MAX_STALENESS = 3  # the label is the number of versions behind, since the versions themselves are unbounded
_RATIOS = (0.01, 0.1, 0.5, 0.8, 0.95, 1.05, 1.25, 2, 10, 100)

disable_created_metrics()  # type: ignore[no-untyped-call]
REGISTRY = CollectorRegistry()
_PART = ["worker", "staleness"]
_checks = Counter("pane_logprob_checks", "Logprob checks", ["ok", "cause"], registry=REGISTRY)
_tokens = Counter("pane_logprob_tokens", "Tokens compared", _PART, registry=REGISTRY)
_gap = Counter("pane_logprob_gap", "Sum of their gaps", _PART, registry=REGISTRY)
_kl = Counter("pane_logprob_kl", "Sum of their KL estimates", _PART, registry=REGISTRY)
_max_gap = Gauge("pane_logprob_max_gap", "Largest gap in the latest check", _PART, registry=REGISTRY)
_ratios = Histogram(
    "pane_logprob_sequence_ratio", "Trainer's over sampler's probability", buckets=_RATIOS, registry=REGISTRY
)
not_pinned = Counter("pane_snapshots_refused", "Failed samples that were not pinned", registry=REGISTRY)
_workers: set[str] = set()


def observe(report: Report, gaps: Gaps, latest_version: int) -> None:
    _checks.labels(str(report.ok).lower(), report.cause or "none").inc()
    for sample in report.samples:
        _ratios.observe(sample.ratio)
    current = latest_version if report.weight_version is None else report.weight_version
    staleness = (current - gaps.version).clip(-1, MAX_STALENESS)
    for index, worker_id in enumerate(gaps.worker_ids):
        if len(_workers) < MAX_WORKERS:
            _workers.add(worker_id)
        for behind, part in gaps.by(staleness, gaps.worker == index).items():
            labels = (
                worker_id if worker_id in _workers else "other",
                {-1: "ahead", MAX_STALENESS: f"{MAX_STALENESS}+"}.get(behind, str(behind)),
            )
            compared = part.tokens - part.not_finite
            _tokens.labels(*labels).inc(compared)
            _gap.labels(*labels).inc((part.mean_gap or 0) * compared)
            _kl.labels(*labels).inc(max(0, part.kl or 0) * compared)
            _max_gap.labels(*labels).set(part.max_gap or 0)
