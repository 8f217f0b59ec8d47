"""The name under which `ktlite.tools.synthetic` knows the sizes of safetensors' types."""

from ktlite.checkpoint.safetensors.headers import ELEMENT_BYTES

__all__ = ["ELEMENT_BYTES"]
