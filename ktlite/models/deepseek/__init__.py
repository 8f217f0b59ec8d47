"""What DeepSeek-V4 and V4.1 share. It is no family of its own."""
