"""Nothing is compiled at run time; this only keeps the import paths of AITER."""
