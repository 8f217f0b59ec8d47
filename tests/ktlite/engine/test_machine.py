import pytest
import torch

from ktlite.config import Config
from ktlite.engine import machine
from ktlite.errors import ConfigError


def with_pci_device(root, vendor, kind):
    folder = root / "sys/bus/pci/devices/0000:41:00.0"
    folder.mkdir(parents=True)
    (folder / "vendor").write_text(f"{vendor}\n")
    (folder / "class").write_text(f"{kind}\n")
    return root


@pytest.mark.parametrize(
    ("vendor", "kind", "visible", "found"),
    [
        ("0x10de", "0x030000", None, True),
        ("0x10de", "0x030200", "3", True),
        ("0x10de", "0x030000", "", False),
        ("0x10de", "0x040300", None, False),
        ("0x1002", "0x030000", None, False),
    ],
    ids=["graphics", "compute", "hidden by the user", "its sound", "another maker's"],
)
def test_finding_a_card_without_its_driver(tmp_path, monkeypatch, vendor, kind, visible, found):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert machine.has_nvidia_card(with_pci_device(tmp_path, vendor, kind)) == found


@pytest.mark.parametrize(("cuda", "cause"), [("13.0", "580 or later"), (None, "has no CUDA")])
def test_a_card_that_torch_cannot_use_is_not_passed_over_unasked(monkeypatch, cuda, cause):
    monkeypatch.setattr(machine, "has_nvidia_card", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(ConfigError, match=f"NVIDIA card.*{cause}.*--device cpu"):
        machine.choose_device("auto")
    assert machine.choose_device("cpu").type == "cpu"


def test_an_fp8_cache_is_refused_on_a_card_without_fp8(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
    with pytest.raises(ConfigError, match="fp8 needs a card with FP8"):
        machine.read_machine(Config(kv_cache="fp8"), torch.device("cuda"))
