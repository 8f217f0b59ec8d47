"""DeepSeek-V4: Flash, Flash-0731 and Pro."""
