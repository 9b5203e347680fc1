"""AITER's gfx1250 MX GEMMs under their own names: `from moekit import aiter`."""

import logging

from ._gemm import gemm_a8w4_mxfp8, gemm_a8w8_mxfp8
from .utility import dtypes

__all__ = ["dtypes", "gemm_a8w4_mxfp8", "gemm_a8w8_mxfp8", "logger"]

logger = logging.getLogger(__name__)
