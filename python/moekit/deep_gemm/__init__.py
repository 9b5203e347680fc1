"""DeepGEMM's FP8 and FP4 GEMMs under their own names: `from moekit import deep_gemm`."""

from . import testing as testing
from . import utils as utils
from ._gemm import *  # noqa: F403
from ._settings import *  # noqa: F403
from .utils import *  # noqa: F403
