import sys

import click

from tests.soak.soak import soak


@click.command()
@click.option("--minutes", type=click.FloatRange(min=1), default=30, show_default=True)
@click.option("--device", default="cpu", show_default=True, help="cpu or cuda[:N].")
@click.option("--ram-experts", default="auto", show_default=True, help="Of 12; under 9, some are only in the files.")
def main(minutes, device, ram_experts):
    """Load a tiny random model's server with 128 clients on loopback, and check every answer."""
    figures, faults = soak(minutes, device, ram_experts)
    for name, figure in figures.items():
        print(f"{name}: {figure}")
    print(*faults[:20], f"FAILED, with {len(faults)} faults" if faults else "PASSED", sep="\n")
    sys.exit(bool(faults))


main()
