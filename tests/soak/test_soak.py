from tests.soak.soak import CLIENTS, soak


def test_one_minute():
    figures, faults = soak(minutes=1, device="cpu", ram_experts=5)
    assert not faults
    assert figures["answers that match the quiet run"] >= CLIENTS and figures["pools killed or frozen"] == 3
    assert figures["experts read from the files"] > 0
    assert figures["disconnects"] and figures["malformed bodies refused"]
