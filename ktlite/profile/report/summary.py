"""A report for the terminal."""

import textwrap
from collections.abc import Iterator

import msgspec

from ktlite.profile.report.figures import Decoding, Report
from ktlite.profile.report.units import bandwidth, milliseconds, number, percent, size


def as_json_text(report: Report) -> str:
    return msgspec.json.format(msgspec.json.encode(report), indent=0).decode()


def as_text(report: Report) -> str:
    setup = report.setup
    decoding = report.decoding
    lines = [
        f"{setup.model}: {report.shape}",
        *(
            f"  {each.formats} in {len(each.layers)} layers: {size(each.expert_bytes)} an expert"
            for each in setup.size_classes
        ),
        f"On {setup.gpu or 'the CPU alone'}, with --gpu-experts {setup.gpu_experts} and "
        f"{'dynamic' if setup.dynamic else 'static'} placement",
        *(_decoding(report, decoding) if decoding else ()),
        "",
        "Pools (measured at start-up):",
        *(
            f"  pool {index}: {bandwidth(pool.bandwidth)}; its limit is {bandwidth(pool.limit)}"
            for index, pool in enumerate(report.pools)
        ),
        *(_predictions(report, decoding) if decoding and decoding.predictions else ()),
        *(_ram_predictions(decoding) if decoding and decoding.ram_predictions else ()),
        "",
        "Advice:",
    ]
    for advice in report.advice:
        lines += textwrap.wrap(advice, 100, initial_indent="  - ", subsequent_indent="    ", break_on_hyphens=False)
    # A profile may come from someone else, and its names must not steer the terminal.
    return "\n".join("".join(filter(str.isprintable, line)) for line in lines)


def _decoding(report: Report, decoding: Decoding) -> Iterator[str]:
    rates = decoding.layer_hit_rates
    worst, best = (report.shape.model_layer(rates.index(rate)) for rate in (min(rates), max(rates)))
    time = decoding.token_time
    yield ""
    yield f"Decoded {decoding.tokens:,} tokens at {number(decoding.tokens_per_second)} tokens/s"
    yield (
        f"Hit rate {percent(decoding.hit_rate)}, from {percent(min(rates))} in layer {worst} "
        f"to {percent(max(rates))} in layer {best}"
    )
    yield f"The rest came from RAM ({percent(decoding.ram_share)}) and from the drive ({percent(decoding.disk_share)})"
    yield f"Promotions {decoding.promotions:,}, or {number(decoding.promotions / decoding.tokens)} a token"
    if drafts := decoding.speculation:
        yield (
            f"Speculation ({report.setup.speculate}): {percent(drafts.acceptance)} of {drafts.drafted:,} drafts "
            f"accepted, for {drafts.gain:.2f}× the speed (derived)"
        )
    yield ""
    yield f"A token takes {milliseconds(time.total)} (measured):"
    device = "GPU" if report.setup.gpu else "device"
    parts = {device: time.gpu, "pools": time.pools, "PCIe": time.pcie, "drive": time.disk, "waiting": time.waiting}
    for name, seconds in parts.items():
        origin = "measured" if name in ("drive", "waiting") else "derived"
        yield f"  {name:<8}{milliseconds(seconds):>10}{seconds / time.total:>6.0%}  {origin}"


def _predictions(report: Report, decoding: Decoding) -> Iterator[str]:
    yield ""
    yield f"To expect, from replaying the last {decoding.replayed_tokens:,} tokens' routing:"
    yield "  --gpu-experts  hit rate  tokens/s     memory"
    for each in decoding.predictions:
        if each.dynamic == report.setup.dynamic:
            memory = size(each.more_bytes, signed=True) if each.more_bytes else "now"
            yield (
                f"  {each.gpu_experts:>13}{percent(each.hit_rate):>10}{number(each.tokens_per_second):>10}{memory:>11}"
                + ("" if each.fits else "  does not fit")
            )


def _ram_predictions(decoding: Decoding) -> Iterator[str]:
    yield "       more RAM     drive  tokens/s"
    for each in decoding.ram_predictions:
        memory = size(each.more_bytes, signed=True)
        yield f"  {memory:>13}{percent(each.disk_share):>10}{number(each.tokens_per_second):>10}"
