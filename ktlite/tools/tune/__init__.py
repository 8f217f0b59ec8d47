"""`ktlite tune`: time this machine's pools, and write the config that suits it."""
