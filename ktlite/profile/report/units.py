"""Figures as people read them."""


def number(value: float) -> str:
    """To three digits, or whole."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:.3g}" if abs(value) >= 0.001 else "0"


def percent(share: float) -> str:
    return f"{share:.1%}"


def milliseconds(seconds: float) -> str:
    return f"{number(1000 * seconds)} ms"


def bandwidth(bytes_a_second: float | None) -> str:
    return "not measured" if bytes_a_second is None else f"{number(bytes_a_second / 1e9)} GB/s"


def size(count: int, signed: bool = False) -> str:
    """In powers of two, as cards are sold."""
    sign = "−" if count < 0 else "+" if signed and count > 0 else ""
    unit, name = (1 << 30, "GB") if abs(count) >= 1 << 30 else (1 << 20, "MB")
    return f"{sign}{number(abs(count) / unit)} {name}"
