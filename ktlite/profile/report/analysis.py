"""From a profile's totals to a report's figures."""

from itertools import accumulate

from ktlite.profile.format import Profile, Replayed, Run, Setup, WhatIf
from ktlite.profile.report.advice import advise
from ktlite.profile.report.costs import MOST_FOR_MISSES, DecodeSeconds, cost_of
from ktlite.profile.report.figures import (
    Decoding,
    Moment,
    PoolUse,
    Prediction,
    RamPrediction,
    Report,
    Speculation,
    TokenTime,
)

_LEAST_BESIDE_DISK = 0.01  # of the drive's time. Its waits are counted up to a step earlier than the rest


def analyse(profile: Profile) -> Report:
    run = profile.run
    decoding = _decoding(profile) if run.routed and run.tokens and run.decode_seconds else None
    report = Report(
        shape=profile.shape,
        setup=profile.setup,
        decoding=decoding,
        pools=_pools(profile),
        usage=profile.usage,
        advice=[],
    )
    report.advice = advise(report)
    return report


def _decoding(profile: Profile) -> Decoding:
    run = profile.run
    shape = profile.shape
    layer_hit_rates = [hits / run.routed / shape.top_k for hits in run.layer_hits]
    hit_rate = sum(layer_hit_rates) / shape.layers
    disk_share = min(run.disk_hits / (run.routed * shape.layers * shape.top_k), 1 - hit_rate)
    time = _token_time(profile)
    stretches = [stretch for stretch in run.timeline if stretch.routed]
    return Decoding(
        tokens=run.tokens,
        steps=run.steps,
        tokens_per_second=run.tokens / run.decode_seconds,
        hit_rate=hit_rate,
        ram_share=1 - hit_rate - disk_share,
        disk_share=disk_share,
        layer_hit_rates=layer_hit_rates,
        promotions=run.promotions,
        timeline=[
            Moment(
                routed=routed,
                hit_rate=each.hits / (each.routed * shape.layers * shape.top_k),
                promotions_per_token=each.promotions / each.routed,
            )
            for each, routed in zip(stretches, accumulate(each.routed for each in stretches), strict=True)
        ],
        token_time=time,
        speculation=_speculation(run),
        replayed_tokens=run.what_if.routed if run.what_if else 0,
        predictions=_predictions(profile, run.what_if, time) if run.what_if else [],
        ram_predictions=_ram_predictions(profile, run.what_if, time) if run.what_if else [],
    )


def _token_time(profile: Profile) -> TokenTime:
    run = profile.run
    seconds = DecodeSeconds.of(profile)
    return TokenTime(
        total=(run.decode_seconds + run.waiting_seconds) / run.tokens,
        gpu=seconds.gpu / run.tokens,
        pools=seconds.pools / run.tokens,
        pcie=seconds.pcie / run.tokens,
        disk=seconds.disk / run.tokens,
        waiting=run.waiting_seconds / run.tokens,
    )


def _predictions(profile: Profile, what_if: WhatIf, time: TokenTime) -> list[Prediction]:
    """A replay knows nothing of prompts, so its error at the present value is taken off the values near it."""
    run = profile.run
    setup = profile.setup
    if (now := _present(setup, what_if)) is None:
        return []
    error = now.hit_rate - what_if.hit_rate
    spread = now.hit_rate * (1 - now.hit_rate)
    # From the replay's seconds to those of a token of the run, which may have had drafts.
    scale = run.routed / run.tokens / what_if.routed
    seconds_now = cost_of(now.misses, setup).seconds * scale
    other_seconds = max(
        time.gpu + time.pools + time.pcie - seconds_now,
        (1 - MOST_FOR_MISSES) * time.gpu,
        _LEAST_BESIDE_DISK * time.disk,
    )
    predictions = []
    for each in what_if.replays:
        nearness = min(each.hit_rate * (1 - each.hit_rate) / spread, 1) if spread else 0
        # Without a GPU a hit takes the same cores as a miss.
        seconds = cost_of(each.misses, setup).seconds * scale if setup.gpu else seconds_now
        seconds += _disk_seconds(time, now, each.disk_share)
        predictions.append(
            Prediction(
                gpu_experts=each.gpu_experts,
                dynamic=each.dynamic,
                hit_rate=min(max(each.hit_rate - nearness * error, 0), 1),
                tokens_per_second=run.tokens
                / run.decode_seconds
                * (other_seconds + seconds_now + time.disk)
                / (other_seconds + seconds),
                more_bytes=(each.gpu_experts - setup.gpu_experts) * profile.shape.layers * profile.shape.expert_bytes,
                fits=each.gpu_experts <= setup.most_gpu_experts,
            )
        )
    return predictions


def _ram_predictions(profile: Profile, what_if: WhatIf, time: TokenTime) -> list[RamPrediction]:
    """An expert from the drive is computed as one from RAM is, so more RAM saves just the wait."""
    run = profile.run
    if (now := _present(profile.setup, what_if)) is None:
        return []
    other_seconds = max(run.decode_seconds / run.tokens - time.disk, _LEAST_BESIDE_DISK * time.disk)
    return [
        RamPrediction(
            more_bytes=each.more_bytes,
            disk_share=each.disk_share,
            tokens_per_second=1 / (other_seconds + _disk_seconds(time, now, each.disk_share)),
        )
        for each in what_if.more_ram
    ]


def _present(setup: Setup, what_if: WhatIf) -> Replayed | None:
    return next((r for r in what_if.replays if (r.gpu_experts, r.dynamic) == (setup.gpu_experts, setup.dynamic)), None)


def _disk_seconds(time: TokenTime, now: Replayed, disk_share: float) -> float:
    return time.disk * disk_share / now.disk_share if now.disk_share else time.disk


def _speculation(run: Run) -> Speculation | None:
    if not run.drafted:
        return None
    return Speculation(
        drafted=run.drafted,
        accepted=run.accepted,
        acceptance=run.accepted / run.drafted,
        saved_seconds=run.saved_seconds,
        gain=1 + run.saved_seconds / run.decode_seconds,
    )


def _pools(profile: Profile) -> list[PoolUse]:
    run = profile.run
    setup = profile.setup
    experts_a_second = cost_of(run.misses, setup).pooled / run.decode_seconds if run.decode_seconds else 0
    return [
        PoolUse(
            node=pool.node,
            threads=pool.threads,
            bandwidth=setup.pool_seconds and pool.slice_bytes / setup.pool_seconds,
            limit=pool.limit,
            average=pool.slice_bytes * experts_a_second,
        )
        for pool in setup.pools
    ]
