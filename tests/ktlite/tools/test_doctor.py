import pytest

from cpu_experts.formats import MXFP4, Q8_0
from ktlite.tools import doctor


@pytest.mark.parametrize("factor", [1.1, float("nan")])
def test_kernels_that_differ_from_a_decoder_fail_by_name(monkeypatch, factor):
    monkeypatch.setattr(doctor, "FORMATS", {"MXFP4": MXFP4, "Q8_0": Q8_0})
    assert doctor._cpu_kernels()[0] == "ok"
    compute = doctor.LocalExperts.compute
    monkeypatch.setattr(doctor.LocalExperts, "compute", lambda *arguments: compute(*arguments) * factor)
    verdict, text = doctor._cpu_kernels()
    assert verdict == "FAILED"
    assert "Q8_0" in text
