"""The part of `aiter.ops` that the MX GEMMs need."""
