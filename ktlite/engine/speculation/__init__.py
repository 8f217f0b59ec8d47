"""Where drafts come from, and how many are worth checking. The engine does the checking."""
