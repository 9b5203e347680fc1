"""The cases, and the targets that each one counts towards."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

# Per-tensor cuBLASLt is left out: it has no block scales, so it is a ceiling and not a peer.
GEMM_LIBRARIES = ("DeepGEMM", "Humming", "cuBLASLt block")
ENGINES = ("vLLM", "SGLang", "Alpha-MoE")
LIMIT = "limit"
WEIGHT_ONLY = ("bf16", "fp8_row", "nvfp4", "int4")


class Target(NamedTuple):
    """Floors for the fastest rival's time over ours."""

    name: str
    mean: float | None
    least: float | None
    rivals: tuple[str, ...] = GEMM_LIBRARIES
    """How the names of their results begin."""


BLOCK_LIMIT = Target("whole block against the hardware's limit", 0.70, None, (LIMIT,))
BLOCK_ENGINES = Target("whole FP8 block against the engines", 1.25, 1.00, ENGINES)
LAYER_ENGINES = Target("whole FP8 layer against the engines", 1.25, 1.00, ENGINES)
LARGE = Target("dense with M > 128, contiguous, masked", 1.00, 0.95)
SMALL = Target("dense with M <= 128", 1.20, 1.00)
GRADIENTS = Target("weight gradient, k-grouped", 1.10, 1.00)
FP8_LAYER = Target("whole FP8 layer against two GEMMs", 0.95, 0.80)
MXFP4_LAYER = Target("whole MXFP4 layer against two GEMMs", 0.90, 0.80)
UNTUNED = Target("shapes that nothing was tuned on", None, 0.80)
FORMAT_LIMIT = Target("weight-only layer against the memory's limit", None, 0.75, (LIMIT,))
BF16_LAYER = Target("whole BF16 layer against PyTorch's", None, 1.40, ("torch",))
FOUR_BIT_LAYER = Target("NVFP4 or INT4 layer against two GEMMs", None, 0.80)
FORMAT_TARGETS = (FORMAT_LIMIT, BF16_LAYER, FOUR_BIT_LAYER)
GEMM_TARGETS = (LARGE, SMALL, GRADIENTS, FP8_LAYER, MXFP4_LAYER, UNTUNED)
BLOCK_TARGETS = (BLOCK_LIMIT, BLOCK_ENGINES, LAYER_ENGINES)


class Routing(NamedTuple):
    """A router's rule. The chosen scores are renormalized, and sigmoid has a correction bias."""

    scoring: Literal["softmax", "sigmoid"] = "softmax"
    groups: int = 1
    kept_groups: int = 1
    scale: float = 1.0


DEEPSEEK_ROUTING = Routing("sigmoid", 8, 4, 2.5)


class Model(NamedTuple):
    name: str
    format: str
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    shared: int = 0
    """The shared expert's width. Only blocks have that expert, and a router."""
    routing: Routing = Routing()


@dataclass(frozen=True)
class Case:
    kind: str
    sizes: tuple[int, ...]
    """Dense and wgrad: M, N, K. Contiguous and masked: groups, mean rows, N, K. K-grouped: groups,
    M, N, mean K. Layer and block: tokens. Copy and read: MiB."""
    model: Model | None = None
    skewed: bool = False
    """Whether the nth busiest group gets 1/n of the rows of the busiest."""
    untuned: bool = False

    @property
    def name(self) -> str:
        return f"{self._shape} skewed" if self.skewed else self._shape

    @property
    def _shape(self) -> str:
        size = self.sizes[0]
        if self.model:
            return f"{self.kind} {self.model.name} {self.model.format} T={size}"
        if self.kind in ("copy", "read"):
            return f"{self.kind} {size} MiB" if size % 1024 else f"{self.kind} {size // 1024} GiB"
        return f"{self.kind} {'x'.join(map(str, self.sizes))}"

    @property
    def family(self) -> str:
        """Cases that share weights, or else their kind of kernel."""
        return f"{self.kind} {self.model.name}" if self.model else self.kind

    @property
    def targets(self) -> tuple[Target, ...]:
        fp8 = self.model is not None and self.model.format == "fp8"
        if self.kind == "block":
            return (BLOCK_LIMIT, BLOCK_ENGINES) if fp8 else (BLOCK_LIMIT,)
        if self.untuned:
            return (UNTUNED,)
        if self.model and self.model.format in WEIGHT_ONLY:
            against = {"bf16": (BF16_LAYER,), "fp8_row": ()}.get(
                self.model.format, (FOUR_BIT_LAYER,)
            )
            return (FORMAT_LIMIT,) if self.sizes[0] <= 64 else against
        if self.kind == "layer":
            return (FP8_LAYER, LAYER_ENGINES) if fp8 else (MXFP4_LAYER,)
        if self.kind == "dense" and self.sizes[0] <= 128:
            return (SMALL,)
        if self.kind in ("dense", "contiguous", "masked"):
            return (LARGE,)
        return (GRADIENTS,) if self.kind in ("wgrad", "k-grouped") else ()

    @property
    def has_engines(self) -> bool:
        return any(target.rivals == ENGINES for target in self.targets)

    def shrunk(self) -> Case:
        """Small enough for a CPU, and named for its own sizes."""

        def cut(size: int) -> int:
            return size if size <= 128 else 128 * -(-size // 4096)

        model = self.model and self.model._replace(
            name=f"tiny-{self.model.name}",
            experts=16,
            hidden=cut(self.model.hidden),
            intermediate=cut(self.model.intermediate),
            shared=cut(self.model.shared),
        )
        return replace(self, sizes=tuple(map(cut, self.sizes)), model=model)


_SIZES: dict[str, list[tuple[int, ...]]] = {
    "copy": [(1024,)],
    "read": [(1024,)],
    "dense": [
        (1, 2112, 7168),
        (128, 576, 7168),
        (128, 4096, 7168),
        (128, 7168, 16384),
        (4096, 4096, 7168),
        (4096, 7168, 2048),
        (4096, 7168, 2112),
        (2112, 4096, 7168),
    ],
    "wgrad": [(2112, 4096, 7168)],
    "contiguous": [(4, 8192, 6144, 7168), (8, 4096, 7168, 3072), (4, 8192, 4096, 4096)],
    "masked": [(6, 1024, 6144, 7168), (32, 192, 7168, 3072), (32, 50, 4096, 4096)],
    "k-grouped": [(4, 4096, 7168, 8192), (8, 4096, 7168, 4096), (16, 4096, 7168, 2048)],
}
_QWEN = Model("qwen3-30b", "fp8", 128, 8, 2048, 768)
_DEEPSEEK_SHARD = Model("dsv3-tp8", "fp8", 256, 8, 7168, 256, 256, DEEPSEEK_ROUTING)
_BLOCKS = [_QWEN, _DEEPSEEK_SHARD, Model("gpt-oss-20b", "mxfp4", 32, 4, 2880, 2880)]
_BLOCK_TOKENS = (1, 4, 16, 64, 512, 2048, 8192)
_LAYERS = [
    _QWEN,
    _DEEPSEEK_SHARD,
    Model("v4-flash", "mxfp4", 256, 6, 4096, 2048),
    Model("dsv3", "fp8", 256, 8, 7168, 2048),
]
# These check that the cost model carries over. Never fit its constants to them.
_UNTUNED = [
    Case("dense", (32, 5120, 8192)),  # Qwen3-32B, attention output
    Case("dense", (512, 24576, 1536)),  # DeepSeek-V3, query
    Case("dense", (3000, 4096, 14336)),  # Llama 3 8B, down
    Case("contiguous", (8, 1024, 28672, 4096)),  # Mixtral 8x7B, gate and up
    Case("contiguous", (20, 1024, 3072, 5120), skewed=True),  # GLM-4.5 on 8 GPUs
    Case("masked", (16, 96, 4096, 1536)),  # Qwen3-235B on 8 GPUs, down
    Case("masked", (48, 64, 4096, 7168), skewed=True),  # Kimi-K2 on 8 GPUs
    Case("layer", (64,), Model("glm-4.5-air", "fp8", 128, 8, 4096, 1408)),
    Case("layer", (512,), Model("qwen3-235b", "fp8", 128, 8, 4096, 1536), skewed=True),
    Case("layer", (256,), Model("mixtral-8x7b", "fp8", 8, 2, 4096, 14336), skewed=True),
]
CASES = [
    *(Case("block", (tokens,), model) for model in _BLOCKS for tokens in _BLOCK_TOKENS),
    *(Case(kind, sizes) for kind, listed in _SIZES.items() for sizes in listed),
    *(Case("layer", (tokens,), model) for model in _LAYERS for tokens in (1, 16, 128, 1024, 8192)),
    *(
        Case("layer", (tokens,), model._replace(format=form))
        for model in (_QWEN, _DEEPSEEK_SHARD)
        for form in WEIGHT_ONLY
        for tokens in (16, 64, 8192)
    ),
    *(replace(case, untuned=True) for case in _UNTUNED),
]
