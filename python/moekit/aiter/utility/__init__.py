"""The part of `aiter.utility` that the MX GEMMs need."""
