"""Turns runs into figures, and figures into tables."""

import statistics
from dataclasses import dataclass, field

import numpy as np

from bench.contenders import RLLM_MODEL_GATEWAY, VLLM_ROUTER
from bench.runner import Run
from bench.target import Phase

_YARDSTICKS = (VLLM_ROUTER.name, RLLM_MODEL_GATEWAY.name)
_CHAT = "chat"


@dataclass
class Row:
    """CPU is the rounds' median for one request or event. Memory, disk and turns cover the whole workload."""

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
    cpu_us_by_round: list[float] = field(default_factory=list)
    # To each yardstick, and to the same gateway in chat. Both figures of a ratio come from the same round.
    cpu_ratios_by_round: dict[str, list[float]] = field(default_factory=dict)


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
        rows = [_row(run, index, baseline) for run in runs]
        yardsticks = {row.gateway: row.cpu_us_by_round for row in rows if row.gateway in _YARDSTICKS}
        for run, row in zip(runs, rows, strict=True):
            others = dict(yardsticks)
            if baseline.in_chat is not None:
                others[_CHAT] = [phases[baseline.in_chat].cpu_us for phases in run.rounds]
            for name, costs in others.items():
                ratios = [own / other for own, other in zip(row.cpu_us_by_round, costs, strict=False)]
                row.cpu_ratios_by_round[name], row.cpu_ratio_to[name] = ratios, statistics.median(ratios)
        size = float(np.mean(baseline.request_bytes))
        p50, p99 = _percentile_ms(baseline, 50), _percentile_ms(baseline, 99)
        tables.append(Table(workload, baseline.title, baseline.unit, size, p50, p99, rows))
    return tables


def _row(run: Run, index: int, baseline: Phase) -> Row:
    phase, rounds = run.phases[index], [phases[index] for phases in run.rounds]
    count = len(phase.latencies_s)
    return Row(
        gateway=run.name,
        count=count,
        per_second=count / phase.wall_s,
        cpu_us=statistics.median(each.cpu_us for each in rounds),
        cpu_us_by_round=[each.cpu_us for each in rounds],
        cpu_us_by_process={
            name: statistics.median(each.cpu_ns[name] / len(each.latencies_s) / 1000 for each in rounds)
            for name, _ in phase.cpu_ns.most_common()
        },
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
    return "\n".join([caption, *text, "median (range) of the rounds:", *map(_spreads, table.rows)])


def _spreads(row: Row) -> str:
    ratios = [
        f"{_spread(values, '.2f', 'x')} {name}"
        for name, values in row.cpu_ratios_by_round.items()
        if name != row.gateway
    ]
    return f"  {row.gateway}: " + ", ".join([_spread(row.cpu_us_by_round, ",.1f", " µs"), *ratios])


def _spread(values: list[float], form: str, unit: str) -> str:
    return f"{statistics.median(values):{form}}{unit} ({min(values):{form}} to {max(values):{form}})"


def _cpu_cells(row: Row, cpu_us: float) -> list[str]:
    ratios = [row.cpu_ratio_to.get(name) for name in _YARDSTICKS]
    return [f"{cpu_us:,.1f}", *(_ratio(r * cpu_us / row.cpu_us) if r else "-" for r in ratios)]


def _ratio(value: float) -> str:
    return f"1/{1 / value:,.1f}" if value < 0.2 else f"{value:.2f}x"


def _scaled(value: float | None, unit: float) -> str:
    return "-" if value is None else f"{value / unit:,.1f}"
