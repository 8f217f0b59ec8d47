"""Which sequences run, on which pages, and when. Integers only: the device is reached through `Lanes`."""
