"""Quantization and layout helpers."""

from .layout import *  # noqa: F403
from .math import *  # noqa: F403
