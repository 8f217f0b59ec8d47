"""Sizes of grids and blocks, for launchers. Triton's own would take 8% of the host's time in a short prefill."""


def cdiv(size: int, step: int) -> int:
    return -(-size // step)


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length() if size else 0
