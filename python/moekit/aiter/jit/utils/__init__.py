"""See `chip_info`."""
