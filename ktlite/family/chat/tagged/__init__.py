"""Calls that are written in XML-like tags: a block holds invokes, which hold parameters.

A family gives its `TagFormat` to `reader.reply_syntax`. `tags` finds the tags, `invokes` makes calls of them, and
`reader` tells real calls from quoted ones. `follower` streams well-formed calls meanwhile, and `grammar` holds a model
to the format. Where a parameter is an element of its own name, which may hold others, the three modules named
`nested_*` take the places of those that they resemble.
"""
