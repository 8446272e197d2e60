"""`targets`, `collectives` and `calibrate`: GPUs and networks."""

import shlex

from torchtwin.reporters.document import Cell, Document, Facts, Headline, Paragraph, Table, figure, known
from torchtwin.reporters.wording import counted, duration, joined, share, size, trust, watts
from torchtwin.results import CalibrateDeviceResult, CalibrateNetworkResult, CollectivesResult, TargetsResult
from torchtwin.results.hardware import FittedLink, TargetFacts


def targets(result: TargetsResult) -> Document:
    if len(result.targets) == 1:
        yield from _target(result.targets[0])
        return
    yield Headline(f"There are {counted(len(result.targets), 'target')}.")
    yield Table(
        result.targets,
        lambda each: {
            "Target": each.name,
            "Memory": figure(each.memory_bytes, size),
            "GB/s": figure(each.memory_gb_per_s),
            "fp16 TFLOP/s": known(each.peak_tflops.get("fp16")) or Cell("none"),
            "Limit": figure(each.power_limit_w, watts),
            "Time from": trust(each.basis, each.time_error_percent),
            "Power from": trust(each.power_basis, each.power_error_percent),
        },
        shown=len(result.targets),
    )
    yield Paragraph(
        "Each error is the mean on cases left out of the fit. `torchtwin targets NAME` gives the sources."
    )


def _target(target: TargetFacts) -> Document:
    yield Headline(target.name)
    yield Facts(
        {
            "SMs": f"{target.sms} at {target.min_clock_mhz:g} to {target.clock_mhz:g} MHz",
            "Peak TFLOP/s": joined(*(f"{name} {rate:,.1f}" for name, rate in target.peak_tflops.items())),
            "Memory": f"{size(target.memory_bytes)} at {target.memory_gb_per_s:,.0f} GB/s",
            "Power": f"{target.idle_w:.0f} W idle, {target.power_limit_w:g} W limit",
            "Host": f"{target.host_us:.0f} µs for each operator",
            "Figures": target.figures_source,
            "Time from": f"{trust(target.basis, target.time_error_percent)}: {joined(*target.time_sources)}",
            "Power from": f"{trust(target.power_basis, target.power_error_percent)}: {joined(*target.power_sources)}",
        }
    )


def collectives(result: CollectivesResult) -> Document:
    yield Headline(
        f"{result.op} on {counted(result.ranks, 'rank')} "
        f"({counted(result.nodes, 'node')}, {result.per_node} to a node), estimated"
    )
    yield Table(
        result.rows,
        lambda each: {
            "size": figure(each.bytes, size),
            "bytes": figure(each.bytes),
            "time (µs)": figure(each.time_us, "{:,.1f}".format),
            "80% band (µs)": Cell(f"{each.time_low_us:,.1f} to {each.time_high_us:,.1f}"),
            "algbw (GB/s)": figure(each.algorithm_gb_per_s, "{:,.3f}".format),
            "busbw (GB/s)": figure(each.bus_gb_per_s, "{:,.3f}".format),
            "algorithm": each.algorithm,
        },
        shown=len(result.rows),
    )


def calibrate_device(result: CalibrateDeviceResult) -> Document:
    yield Headline(
        f"Took {counted(result.measurements, 'measurement')} on {result.device}, and wrote {result.output}."
    )
    if result.time_error_percent is not None:
        yield Paragraph(
            f"On sizes left out of the fit, single kernels are off by {result.time_error_percent:.0f}% on average."
        )
    if result.power_error_percent is not None:
        yield Paragraph(f"Their power is off by {result.power_error_percent:.0f}%.")
    yield Paragraph(f"Use it with `torchtwin estimate INPUT --target {shlex.quote(result.output)}`.")


def calibrate_network(result: CalibrateNetworkResult) -> Document:
    if result.output is None:
        return
    points = counted(sum(sweep.points for sweep in result.sweeps), "measurement")
    yield Headline(f"Wrote {result.output}, fitted to {points} of {result.library}.")
    yield Facts(
        {
            "GPUs to a node": str(result.gpus_per_node),
            "inside a node": _link(result.intra_node),
            "between nodes": _link(result.inter_node),
        }
    )
    yield Table(
        result.sweeps,
        lambda each: {
            "operation": each.op,
            "nodes × ranks": Cell(f"{each.nodes} × {each.per_node}"),
            "points": figure(each.points),
            "best busbw (GB/s)": figure(each.best_bus_gb_per_s, "{:.4g}".format),
            "error of the links alone": figure(each.link_error_percent / 100, share),
        },
        shown=len(result.sweeps),
    )
    yield Paragraph("The file repeats these layouts as measured. Others are predicted from the links.")


def _link(link: FittedLink | None) -> str:
    if link is None:
        return "not measured"
    rate = link.bandwidth_gb_per_s
    return f"{rate:.4g} GB/s ({8 * rate:.4g} Gbit/s) for each rank, {duration(link.latency_us / 1000)} a hop"
