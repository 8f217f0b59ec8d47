"""`ktlite tune`: measure this machine, and write what was found as a config."""

import json
from collections.abc import Callable, Iterator

import msgspec

from ktlite.checkpoint.locate import locate_headers
from ktlite.config import Config, Promotion
from ktlite.engine.assembly import describe_model
from ktlite.engine.machine import choose_device, read_machine
from ktlite.models import family_of, open_model
from ktlite.plan import make_plan
from ktlite.plan.kv_cache import choose_numerics
from ktlite.tools.synthetic.trials import Trials
from ktlite.tools.tune.drive import drive_bandwidth
from ktlite.tools.tune.search import Trial, search

_DRIVE_SHARE = 0.1  # of the time
_MOST_DRIVE_S = 5


def tune(config: Config, seconds: float, tell: Callable[[str], None]) -> str:
    """The file's text. `tell` hears of each figure as it is measured."""
    with locate_headers(config.model, family_of) as path:
        model = describe_model(open_model(path, draft=config.draft), config)
    is_downloaded = path.exists()  # a stand-in with only the headers is gone by now
    machine = read_machine(config, choose_device(config.device))
    plan = make_plan(model, choose_numerics(model, config), config, machine)  # refuses what `serve` would
    trials = Trials(model.experts, machine)
    findings = search(config, machine, trials, seconds, lambda trial: tell(_figure(trial)))

    comments = [
        f"Written by `ktlite tune` for {model.name}, on {machine.gpu.name if machine.gpu else 'the CPU device'}.",
        "How fast the pools compute one token's missed experts:",
        *(f"  {_figure(trial)}{'  (chosen)' if trial is findings.best else ''}" for trial in findings.trials),
    ]
    if findings.skipped:
        comments.append(f"No time was left for: {'; '.join(findings.skipped)}.")
    if machine.gpu:
        rates = trials.time_link(findings.best.config)
        comments += [
            f"PCIe: {trials.expert_bytes / 1e9 / rates.upload:.1f} GB/s. When it and the pools both run, "
            f"each is {rates.contention:.2f} times slower.",
            "The server measures that again at each start, and shares the misses by it.",
        ]
        tell(comments[-2])
    best = findings.best.config
    if is_downloaded:
        bandwidth = drive_bandwidth(path, min(seconds * _DRIVE_SHARE, _MOST_DRIVE_S))
        comments.append(f"The model's drive: {bandwidth / 1e9:.2f} GB/s.")
        if plan.host.on_disk:
            best = msgspec.structs.replace(best, disk_rate=min(max(round(bandwidth / 1e9, 3), 0.001), 1000))
    else:
        comments.append("The model's drive was not measured, since the weights have not been downloaded.")
    tell(comments[-1])
    return "\n".join([*(f"# {comment}" for comment in comments), "", *as_toml(best), ""])


def as_toml(config: Config) -> Iterator[str]:
    """The settings that differ from the defaults."""
    yield f"version = {config.version}"
    yield from _changes(msgspec.structs.replace(config, pools=(), promotion=Promotion()))
    if promotion := _changes(config.promotion):
        yield from ("", "[promotion]", *promotion)
    for pool in config.pools:
        yield from ("", "[[pools]]", *_changes(pool))


def _changes(table: msgspec.Struct) -> list[str]:
    defaults = msgspec.structs.asdict(type(table)())
    # For texts, numbers, truths and lists of them, JSON is TOML too.
    return [
        f"{key} = {json.dumps(value, ensure_ascii=False)}"
        for key, value in msgspec.structs.asdict(table).items()
        if value != defaults[key]
    ]


def _figure(trial: Trial) -> str:
    return f"{trial.timing.bandwidth / 1e9:6.1f} GB/s  {trial.name}"
