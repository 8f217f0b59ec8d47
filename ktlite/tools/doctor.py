"""`ktlite doctor`: what this machine has, and whether every kernel is right on it."""

import mmap
import platform
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch
from msgspec.structs import replace

from cpu_experts import linux
from cpu_experts.activation import Activation
from cpu_experts.crew import Crew
from cpu_experts.formats import FORMATS, MXFP4
from cpu_experts.layout import ExpertFormats, ExpertLayout
from cpu_experts.local import LocalExperts
from cpu_experts.store import ExpertStore
from cpu_experts.tiers import Tier, best_tier
from cpu_experts.topology import read_topology
from ktlite.config import Config
from ktlite.engine.assembly import open_engine
from ktlite.engine.compiling import compiling
from ktlite.engine.engine import Engine
from ktlite.engine.machine import choose_device, has_nvidia_card
from ktlite.errors import KtliteError
from ktlite.launch.about import cpu_name, driver_version
from ktlite.messages import Generate, Sampling
from ktlite.plan.cores import format_cpu_list
from ktlite.plan.machine import GB
from ktlite.tools.synthetic import write_checkpoint
from ktlite.tools.synthetic.description import families
from ktlite.tools.synthetic.experts import as_slot, random_expert

_PACKAGES = ("torch", "triton", "numba", "numpy", "pyzmq")
_OLDEST_CARD = (8, 0)  # for bfloat16
_TIER_TOLERANCE = 0.03  # rounding activations to 8 bits costs about 0.012

Verdict = Literal["ok", "warning", "FAILED"]
Result = tuple[Verdict, str]


class Finding(NamedTuple):
    subject: str
    verdict: Verdict
    text: str


def examine(device: str) -> Iterator[Finding]:
    """A check that fails does not stop the others."""
    checks: dict[str, Callable[[], Result]] = {
        "software": _software,
        "driver": _driver,
        "card": lambda: _card(device),
        "CPU": _cpu,
        "NUMA": _numa,
        "limits": _limits,
        "huge pages": _huge_pages,
        "CPU kernels": _cpu_kernels,
        **{family.name: partial(_engine, device, family.tiny_width) for family in families().values()},
    }
    for subject, check in checks.items():
        try:
            with compiling(f"Checking {subject}"):
                result = check()
            yield Finding(subject, *result)
        except KtliteError as error:
            yield Finding(subject, "FAILED", str(error))
        except Exception as error:  # a broken installation fails in any way, and that is what the report is for
            yield Finding(subject, "FAILED", f"{type(error).__name__}: {error}")


def _software() -> Result:
    packages = ", ".join(f"{name} {version(name)}" for name in _PACKAGES)
    return "ok", f"Python {platform.python_version()}, {packages}, {platform.system()} {platform.release()}"


def _driver() -> Result:
    found = driver_version()
    if torch.cuda.is_available():
        return "ok", f"NVIDIA {found or 'of unknown version'}, with torch for CUDA {torch.version.cuda}"
    if not found:
        return "warning", "no NVIDIA driver is loaded"
    if not torch.version.cuda:
        return "warning", f"NVIDIA {found}, but this build of torch has no CUDA. Install one that has."
    return "warning", (
        f"NVIDIA {found}, but torch finds no card. "
        f"Check CUDA_VISIBLE_DEVICES, and that the driver is new enough for CUDA {torch.version.cuda}."
    )


def _card(name: str) -> Result:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available() and not has_nvidia_card()):
        return "warning", "none is used; the CPU device suits only small models"
    device = choose_device(name)
    card = torch.cuda.get_device_properties(device)
    free, total = torch.cuda.mem_get_info(device)
    text = f"{card.name}, sm_{card.major}{card.minor}, {free / GB:.1f} of {total / GB:.1f} GB free"
    if (card.major, card.minor) < _OLDEST_CARD:
        return "FAILED", f"{text}. The kernels need bfloat16, which came with sm_80."
    return "ok", text


def _cpu() -> Result:
    text = f"{cpu_name()}, {best_tier()} kernels"
    return ("warning", f"{text}, which are several times slower") if best_tier() == Tier.PORTABLE else ("ok", text)


def _numa() -> Result:
    nodes = read_topology().nodes
    text = "; ".join(
        f"node {node.id or 0}: {node.memory / GB:.0f} GB, {len(node.cores)} cores "
        f"({format_cpu_list(cpu for core in node.cores for cpu in core.cpus)})"
        for node in nodes
    )
    try:
        for node in nodes:
            if node.id is not None and node.memory and len(nodes) > 1:
                linux.bind_to_node(np.frombuffer(mmap.mmap(-1, mmap.PAGESIZE), np.uint8), node.id)
    except OSError as error:
        return "warning", (
            f"{text}. Binding memory to a node is denied ({error.strerror}), which can halve the pools' speed. "
            "A container needs CAP_SYS_NICE."
        )
    return "ok", text


def _limits() -> Result:
    topology = read_topology()
    quota = "no CPU quota" if topology.cpu_limit is None else f"a quota of {topology.cpu_limit:g} cores"
    limit = "" if topology.memory_limit is None else f" under a cgroup's limit of {topology.memory_limit / GB:.1f} GB"
    return "ok", f"{topology.available_memory / GB:.1f} GB of RAM available{limit}, {quota}"


def _huge_pages() -> Result:
    layout = _small_layout(ExpertFormats(MXFP4, MXFP4, MXFP4))
    with closing(ExpertStore([layout], [1], [None])) as store:
        gate, up, down = random_expert(layout.formats, layout.hidden, layout.inter, np.random.default_rng(0))
        store.write(0, gate, up, down)
        if store.huge_pages:
            return "ok", "shared memory gets them"
    return "warning", "shared memory gets none, so the pools lose a little speed. Linux 6.1 and later can give them."


def _cpu_kernels() -> Result:
    """Compiling is what takes time, so each expert tries three formats at once."""
    formats = list(FORMATS.values())
    experts = [ExpertFormats(*(formats * 2)[first : first + 3]) for first in range(0, len(formats), 3)]
    errors = {each: _error_of_best_tier(each) for each in experts}
    wrong = [f"{error:.1%} with {each}" for each, error in errors.items() if not error < _TIER_TOLERANCE]
    if wrong:
        return "FAILED", f"{best_tier()} differs from float32 by {'; '.join(wrong)}"
    return "ok", f"{best_tier()} differs from float32 by at most {max(errors.values()):.1%} in {len(formats)} formats"


def _error_of_best_tier(formats: ExpertFormats) -> float:
    """Against numpy, for one token and for several, which take different ways through the kernels."""
    rng = np.random.default_rng(0)
    layout = _small_layout(formats)
    matrices = random_expert(formats, layout.hidden, layout.inter, rng)
    experts = LocalExperts(as_slot(matrices)[None], layout, best_tier(), Crew(1))
    x = rng.standard_normal((8, layout.hidden), np.float32)
    got = [
        experts.compute(part, np.zeros((len(part), 1), np.int32), np.ones((len(part), 1))) for part in (x[:1], x[1:])
    ]
    gate, up, down = (matrix.decode() for matrix in matrices)
    limit = layout.activation.limit
    gates = np.minimum(x @ gate.T, limit)
    exact = (gates / (1 + np.exp(-gates)) * np.clip(x @ up.T, -limit, limit)) @ down.T
    return float(np.linalg.norm(np.concatenate(got) - exact) / np.linalg.norm(exact))


def _small_layout(formats: ExpertFormats) -> ExpertLayout:
    return ExpertLayout(256, (256,), Activation(10.0), formats)


def _engine(device: str, width: str) -> Result:
    """On a GPU, start-up compares each kernel with its twin, and names any that differs."""
    config = Config(device=device, gpu_experts=8, max_model_len=1024, max_num_seqs=2, cpu_threads=1)
    if device == "auto" and not torch.cuda.is_available():
        config = replace(config, device="cpu")
    with tempfile.TemporaryDirectory(prefix="ktlite-") as folder:
        model = write_checkpoint(Path(folder) / "model", width)
        with open_engine(config, model, Path(folder)) as engine:
            _count(engine, prompt=list(range(100, 250)), new=8)
            pinned = engine.runner.experts.host.fetchable
    if config.device == "cpu":
        return "ok", "a small model counts correctly on the CPU device"
    if not pinned:
        return "warning", "a small model counts correctly, but pinning memory is denied, which costs much speed"
    return "ok", "each of its GPU kernels agrees with its twin, and a small model counts correctly"


def _count(engine: Engine, prompt: list[int], new: int) -> None:
    engine.add(Generate(id="doctor", prompt=prompt, max_tokens=new, sampling=Sampling(temperature=0)))
    expected = list(range(prompt[-1] + 1, prompt[-1] + 1 + new))
    tokens = []
    while engine.has_work:
        for output in engine.step():
            if output.error:
                raise KtliteError(output.error)
            tokens += output.tokens
    if tokens != expected:
        raise KtliteError(f"A model that counts gave {tokens}, not {expected}.")
