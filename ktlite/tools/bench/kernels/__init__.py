"""`ktlite bench kernels`: each kernel's speed at DeepSeek-V4-Flash's shapes, beside the machine's limit."""
