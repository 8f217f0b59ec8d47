"""What to do about the figures, in plain words."""

from collections.abc import Iterator

from ktlite.profile.report.figures import Decoding, Report
from ktlite.profile.report.units import size

_FEW_TOKENS = 256
_WORTH_A_RESTART = 1.05  # times the speed
_HARDLY_SLOWER = 0.98
_LARGE_PART = 0.2  # of a token's time
_POOR_USE = 0.6  # of a pool's limit


def advise(report: Report) -> list[str]:
    decoding = report.decoding
    if decoding is None:
        return ["Nothing has been decoded yet. Send some of your usual requests, and look again."]
    rules = (_drive, _slots, _placement, _pools, _waiting, _drafts)
    advice = [line for rule in rules for line in rule(report, decoding)]
    if decoding.tokens < _FEW_TOKENS:
        advice.insert(0, f"Only {decoding.tokens} tokens have been decoded, so take these figures as rough.")
    return advice or ["No setting stands out: nothing that this report can see would gain more than 5%."]


def _drive(report: Report, decoding: Decoding) -> Iterator[str]:
    speed = decoding.tokens_per_second
    fastest = max((each.tokens_per_second for each in decoding.ram_predictions), default=0)
    if fastest > _WORTH_A_RESTART * speed:
        enough = next(each for each in decoding.ram_predictions if _WORTH_A_RESTART * each.tokens_per_second > fastest)
        yield (
            f"The drive takes {decoding.token_time.disk / decoding.token_time.total:.0%} of a token's time. With "
            f"{size(enough.more_bytes)} more RAM for experts, expect about {enough.tokens_per_second:.0f} tokens/s, "
            f"against {speed:.0f} now. A faster drive or a smaller format helps too."
        )


def _slots(report: Report, decoding: Decoding) -> Iterator[str]:
    setup = report.setup
    speed = decoding.tokens_per_second
    if not setup.gpu:
        yield (
            "This run had no GPU, so the CPU computed the hot experts too, and the predicted speeds differ only by "
            "waits for the drive. The hit rates show what a card would get."
        )
        return
    options = [each for each in decoding.predictions if each.dynamic == setup.dynamic]
    faster = [each for each in options if each.tokens_per_second > _WORTH_A_RESTART * speed]
    if best := next((each for each in reversed(faster) if each.fits), None):
        fills_card = best.gpu_experts == setup.most_gpu_experts
        cost = " It may leave less room for prefill, which slows long prompts." if fills_card else ""
        yield (
            f"Try --gpu-experts {best.gpu_experts}. It fits this card, and should give {best.hit_rate:.0%} hits and "
            f"about {best.tokens_per_second:.0f} tokens/s, against {speed:.0f} now.{cost}"
        )
    elif faster:
        yield (
            f"Nothing that fits this card would gain much. With {size(faster[0].more_bytes)} more, --gpu-experts "
            f"{faster[0].gpu_experts} should give about {faster[0].tokens_per_second:.0f} tokens/s, against "
            f"{speed:.0f} now. A shorter --max-model-len or a lower --max-num-seqs frees some memory."
        )
    elif lean := next((e for e in options if e.more_bytes < 0 and e.tokens_per_second > _HARDLY_SLOWER * speed), None):
        yield (
            f"--gpu-experts {lean.gpu_experts} should decode as fast, and would free {size(-lean.more_bytes)} "
            "for a longer context."
        )


def _placement(report: Report, decoding: Decoding) -> Iterator[str]:
    hit_rates = {e.dynamic: e.hit_rate for e in decoding.predictions if e.gpu_experts == report.setup.gpu_experts}
    if len(hit_rates) == 2 and hit_rates[True] > hit_rates[False] + 0.03:
        yield (
            f"Use --placement dynamic. Following the routing should give {hit_rates[True]:.0%} hits, where the "
            f"fixed set got {hit_rates[False]:.0%}."
        )


def _pools(report: Report, decoding: Decoding) -> Iterator[str]:
    share = decoding.token_time.pools / decoding.token_time.total
    uses = [pool.bandwidth / pool.limit for pool in report.pools if pool.bandwidth and pool.limit]
    if share < _LARGE_PART or not uses:
        return
    if min(uses) >= _POOR_USE:
        remedy = "They read about as fast as their cores can, so only more cores or faster memory would speed them up."
    elif max(uses) >= _POOR_USE:
        remedy = (
            f"Pool {uses.index(min(uses))} has bandwidth to spare while another is at its limit. Give it a larger "
            "`share`, or let `ktlite tune` balance them."
        )
    else:
        remedy = (
            f"They reach only {max(uses):.0%} of what their cores can read, so memory is not what holds them back. "
            "`ktlite tune` tries other thread counts and layouts."
        )
    yield f"The pools take {share:.0%} of a token's time. {remedy}"


def _waiting(report: Report, decoding: Decoding) -> Iterator[str]:
    if (share := decoding.token_time.waiting / decoding.token_time.total) > _LARGE_PART:
        yield (
            f"Replies spent {share:.0%} of their time waiting for other requests' prompts. Prompts that begin alike "
            "come from the prefix cache, so keep what changes at their end. --max-num-seqs 1 never interrupts a reply."
        )


def _drafts(report: Report, decoding: Decoding) -> Iterator[str]:
    drafts = decoding.speculation
    if drafts and drafts.gain > _WORTH_A_RESTART:
        yield f"Keep speculation on: {drafts.acceptance:.0%} of drafts were right, for {drafts.gain:.2f}× the speed."
    elif drafts and drafts.gain < 1 and report.setup.speculate != "lookup":
        yield (
            f"Drafts did not pay on this work: {drafts.acceptance:.0%} were right. --speculate lookup would give the "
            "draft head's memory to hot experts."
        )
