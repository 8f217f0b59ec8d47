"""Reads calls that are written in XML-like tags: a block holds invokes, which hold parameters.

A family gives its `TagFormat` to `reader.reply_syntax`. `tags` finds the tags, `invokes` makes calls of them, and
`reader` tells real calls from quoted ones.
"""
