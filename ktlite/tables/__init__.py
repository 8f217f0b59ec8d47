"""Bringing rows of look-up tables from the checkpoint's files, or from RAM, to the device."""
