"""DeepGEMM's FP8, FP4 and BF16 GEMMs under their own names: `from moekit import deep_gemm`."""

from . import testing as testing
from . import utils as utils
from ._bf16 import *  # noqa: F403
from ._gemm import *  # noqa: F403
from ._settings import *  # noqa: F403
from .utils import *  # noqa: F403
