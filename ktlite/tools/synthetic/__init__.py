"""Checkpoints of random weights that do a real one's work, and whose output can be checked.

The embedding dominates the residual stream and carries two things. The head reads an identity code, so greedy decoding
counts up: "w500 w501" gives "w502". The routers read the token's experts, so counting replays a routing trace.
"""

from ktlite.tools.synthetic.checkpoint import write_checkpoint

__all__ = ["write_checkpoint"]
