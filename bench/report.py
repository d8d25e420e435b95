"""Turns runs into figures, and figures into tables."""

from dataclasses import dataclass, field

import numpy as np

from bench.contenders import RLLM_MODEL_GATEWAY, VLLM_ROUTER
from bench.runner import Run
from bench.target import Phase

_YARDSTICKS = (VLLM_ROUTER.name, RLLM_MODEL_GATEWAY.name)


@dataclass
class Row:
    """CPU is for one request or event. Memory, disk and turns cover the whole workload."""

    gateway: str
    count: int
    per_second: float
    cpu_us: float
    cpu_us_by_process: dict[str, float]
    added_p50_ms: float
    added_p99_ms: float
    peak_memory_bytes: int | None
    disk_bytes: int | None
    disk_bytes_per_session: float | None
    turns_sent: int
    turns_recorded: int | None
    cpu_ratio_to: dict[str, float] = field(default_factory=dict)


@dataclass
class Table:
    workload: str
    title: str
    unit: str
    mean_request_bytes: float
    direct_p50_ms: float
    direct_p99_ms: float
    rows: list[Row]


def tabulate(workload: str, direct: Run, runs: list[Run]) -> list[Table]:
    tables = []
    for index, baseline in enumerate(direct.phases):
        rows = [_row(run, run.phases[index], baseline) for run in runs]
        yardsticks = [row for row in rows if row.gateway in _YARDSTICKS]
        for row in rows:
            row.cpu_ratio_to = {other.gateway: row.cpu_us / other.cpu_us for other in yardsticks}
        size = float(np.mean(baseline.request_bytes))
        p50, p99 = _percentile_ms(baseline, 50), _percentile_ms(baseline, 99)
        tables.append(Table(workload, baseline.title, baseline.unit, size, p50, p99, rows))
    return tables


def _row(run: Run, phase: Phase, baseline: Phase) -> Row:
    count = len(phase.latencies_s)
    return Row(
        gateway=run.name,
        count=count,
        per_second=count / phase.wall_s,
        cpu_us=phase.cpu_ns.total() / count / 1000,
        cpu_us_by_process={name: ns / count / 1000 for name, ns in phase.cpu_ns.most_common()},
        added_p50_ms=_percentile_ms(phase, 50) - _percentile_ms(baseline, 50),
        added_p99_ms=_percentile_ms(phase, 99) - _percentile_ms(baseline, 99),
        peak_memory_bytes=run.peak_memory_bytes,
        disk_bytes=run.disk_bytes,
        disk_bytes_per_session=None if run.disk_bytes is None else run.disk_bytes / run.sessions,
        turns_sent=run.turns_sent,
        turns_recorded=run.turns_recorded,
    )


def _percentile_ms(phase: Phase, percent: int) -> float:
    return float(np.percentile(phase.latencies_s, percent)) * 1000


def render(table: Table) -> str:
    header = ["", f"CPU µs/{table.unit}", "vs router", "vs rllm", "+p50 ms", "+p99 ms", f"{table.unit}s/s"]
    lines = [[*header, "peak MB", "disk MB", "KB/session", "recorded"]]
    for row in table.rows:
        lines.append(
            [
                row.gateway,
                *_cpu_cells(row, row.cpu_us),
                f"{row.added_p50_ms:,.2f}",
                f"{row.added_p99_ms:,.2f}",
                f"{row.per_second:,.0f}",
                _scaled(row.peak_memory_bytes, 1e6),
                _scaled(row.disk_bytes, 1e6),
                _scaled(row.disk_bytes_per_session, 1e3),
                "-" if row.turns_recorded is None else f"{row.turns_recorded}/{row.turns_sent}",
            ]
        )
        if len(row.cpu_us_by_process) > 1:
            lines += [[f"  {name}", *_cpu_cells(row, us)] for name, us in row.cpu_us_by_process.items()]
    widths = [max(len(line[i]) for line in lines if i < len(line)) for i in range(len(lines[0]))]
    text = ["  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]) for name, *cells in lines]
    caption = (
        f"{table.title}: mean request {table.mean_request_bytes / 1000:,.1f} KB; "
        f"direct latency p50 {table.direct_p50_ms:.2f} ms, p99 {table.direct_p99_ms:.2f} ms"
    )
    return "\n".join([caption, *text])


def _cpu_cells(row: Row, cpu_us: float) -> list[str]:
    ratios = [row.cpu_ratio_to.get(name) for name in _YARDSTICKS]
    return [f"{cpu_us:,.1f}", *(_ratio(r * cpu_us / row.cpu_us) if r else "-" for r in ratios)]


def _ratio(value: float) -> str:
    return f"1/{1 / value:,.1f}" if value < 0.2 else f"{value:.2f}x"


def _scaled(value: float | None, unit: float) -> str:
    return "-" if value is None else f"{value / unit:,.1f}"
