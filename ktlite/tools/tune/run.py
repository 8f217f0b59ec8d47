"""`ktlite tune`: measure this machine, and write what was found as a config."""

import json
from collections.abc import Callable, Iterator

import msgspec

from ktlite.config import Config, Promotion
from ktlite.engine.headers import describe_without_weights
from ktlite.engine.machine import choose_device, read_machine
from ktlite.plan import make_plan
from ktlite.plan.kv_cache import choose_numerics
from ktlite.tools.synthetic.trials import Trials
from ktlite.tools.tune.search import Trial, search


def tune(config: Config, seconds: float, tell: Callable[[str], None]) -> str:
    """The file's text. `tell` hears of each figure as it is measured."""
    model = describe_without_weights(config)
    machine = read_machine(config, choose_device(config.device))
    make_plan(model, choose_numerics(model, config), config, machine)  # refuses what `serve` would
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
    return "\n".join([*(f"# {comment}" for comment in comments), "", *as_toml(findings.best.config), ""])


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
