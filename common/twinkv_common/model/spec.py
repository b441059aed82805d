"""What a model's `config.json` says, in one form for all architectures."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from ..errors import ArchitectureError, StartupError
from .quantization import Packing, Quantization
from .rope import Rope

Architecture = Literal["llama", "qwen3", "qwen3_5", "generic"]
_ARCHITECTURES: dict[str, Architecture] = {
    "llama": "llama",
    "mistral": "llama",
    "qwen2": "llama",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3",
    "qwen3_5": "qwen3_5",
    "qwen3_5_text": "qwen3_5",
    "qwen3_5_moe": "qwen3_5",
    "qwen3_5_moe_text": "qwen3_5",
}


_LIMIT_KEYS = (
    *("max_position_embeddings", "n_positions", "n_ctx", "max_seq_len", "seq_length"),
    *("max_context_length", "max_sequence_length", "model_max_length"),
)


@dataclass(frozen=True)
class DeltaNet:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    kernel: int

    @property
    def conv_width(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


@dataclass(frozen=True)
class Experts:
    count: int
    active: int
    width: int
    renormalised: bool


@dataclass(frozen=True)
class Generic:
    """A model that only mlx-lm's own code runs. The MLX engine measures the sizes."""

    refusal: str  # why the engines' own code does not
    parameters: int = 0
    bits: int = 0  # if it is stored packed
    token_values: int = 1
    state_bytes: int = 0


@dataclass(frozen=True)
class ModelSpec:
    architecture: Architecture
    vocab: int
    width: int
    mlp_width: int  # beside experts, that of the shared one, or 0
    recurrent_layers: tuple[bool, ...]  # one entry per layer
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    max_positions: int
    tied: bool
    attention_bias: bool
    output_bias: bool  # of attention
    mlp_bias: bool
    rope: Rope
    delta: DeltaNet | None
    experts: Experts | None = None
    generic: Generic | None = None
    quantization: Quantization | None = None
    mtp: bool = False  # whether the MTP head is loaded: one more attention layer, and one vector

    @staticmethod
    def from_config(config: Mapping[str, Any]) -> "ModelSpec":
        kind = config.get("model_type")
        try:
            text = {**config, **config.get("text_config", {})}
            try:
                if not isinstance(kind, str) or kind not in _ARCHITECTURES:
                    raise ArchitectureError(f"the architecture {kind!r} is not supported")
                return _read(_ARCHITECTURES[kind], text)
            except ArchitectureError as error:
                return _generic(text, Generic(str(error)))
        except KeyError as error:
            raise StartupError(f"config.json lacks {error}: get the model again") from error
        except (TypeError, ValueError, ArithmeticError) as error:
            raise StartupError(f"config.json has a bad value ({error}): correct it") from error

    @property
    def kv_layers(self) -> int:
        return self.recurrent_layers.count(False) + self.mtp

    @property
    def bits(self) -> int | None:
        stored = self.generic.bits if self.generic else 0
        return self.quantization.usual.bits if self.quantization else stored or None

    def token_bytes(self, itemsize: int) -> int:
        """The KV of one token."""
        if self.generic:
            return self.generic.token_values * itemsize
        return self.kv_layers * 2 * self.kv_heads * self.head_dim * itemsize

    def checkpoint_bytes(self, itemsize: int) -> int:
        """One recurrent state: float32 matrices, and the convolution's last inputs."""
        if not (d := self.delta):
            return self.generic.state_bytes if self.generic else 0
        layer = (
            d.value_heads * d.key_dim * d.value_dim * 4 + (d.kernel - 1) * d.conv_width * itemsize
        )
        return self.recurrent_layers.count(True) * layer + self.mtp * self.width * 4

    def weight_bytes(self, itemsize: int) -> int:
        if self.generic:
            each_one = self.bits / 8 + itemsize / 32 if self.bits else itemsize
            return int(self.generic.parameters * each_one)
        shapes = self.tensor_shapes()
        packings = self.quantization.packings(shapes) if self.quantization else {}
        each = {name: p.bits / 8 + 2 * itemsize / p.group for name, p in packings.items()}
        return int(sum(math.prod(s) * each.get(name, itemsize) for name, s in shapes.items()))

    def quantized(self, bits: int | None) -> "ModelSpec":
        """As `--quantize` would have it."""
        if bits and self.bits not in (None, bits):
            raise StartupError(
                f"this checkpoint is already {self.bits}-bit:"
                " drop --quantize, or give the bfloat16 original"
            )
        if not bits or self.bits:
            return self
        return replace(self, quantization=Quantization(Packing(bits)))

    def packed_at_load(self) -> dict[str, Packing]:
        chosen = self.quantization
        return chosen.packings(self.tensor_shapes()) if chosen and not chosen.stored else {}

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every weight, under its Hugging Face name less the prefix of the text model."""
        shapes = {"embed_tokens.weight": (self.vocab, self.width), "norm.weight": (self.width,)}
        if not self.tied:
            shapes["lm_head.weight"] = (self.vocab, self.width)
        for n, recurrent in enumerate(self.recurrent_layers):
            shapes |= {f"layers.{n}.{k}": v for k, v in self._layer_shapes(recurrent).items()}
        if self.mtp:
            norms = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
            shapes |= {f"mtp.{name}.weight": (self.width,) for name in norms}
            shapes["mtp.fc.weight"] = (self.width, 2 * self.width)
            shapes |= {f"mtp.layers.0.{k}": v for k, v in self._layer_shapes(False).items()}
        return shapes

    def _layer_shapes(self, recurrent: bool) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {
            "input_layernorm.weight": (self.width,),
            "post_attention_layernorm.weight": (self.width,),
        }

        def linear(name: str, outputs: int, inputs: int, bias: bool = False) -> None:
            shapes[f"{name}.weight"] = (outputs, inputs)
            if bias:
                shapes[f"{name}.bias"] = (outputs,)

        if e := self.experts:  # stacked, under MLX's names
            linear("mlp.gate", e.count, self.width)
            for name in ("gate", "up"):
                shapes[f"mlp.switch_mlp.{name}_proj.weight"] = (e.count, e.width, self.width)
            shapes["mlp.switch_mlp.down_proj.weight"] = (e.count, self.width, e.width)
        if self.mlp_width:
            mlp = "mlp.shared_expert" if self.experts else "mlp"
            linear(f"{mlp}.gate_proj", self.mlp_width, self.width, self.mlp_bias)
            linear(f"{mlp}.up_proj", self.mlp_width, self.width, self.mlp_bias)
            linear(f"{mlp}.down_proj", self.width, self.mlp_width, self.mlp_bias)
            if self.experts:
                linear("mlp.shared_expert_gate", 1, self.width)
        if recurrent and (d := self.delta):
            linear("linear_attn.in_proj_qkv", d.conv_width, self.width)
            linear("linear_attn.in_proj_z", d.value_heads * d.value_dim, self.width)
            linear("linear_attn.in_proj_a", d.value_heads, self.width)
            linear("linear_attn.in_proj_b", d.value_heads, self.width)
            linear("linear_attn.out_proj", self.width, d.value_heads * d.value_dim)
            shapes["linear_attn.conv1d.weight"] = (d.conv_width, 1, d.kernel)
            shapes["linear_attn.norm.weight"] = (d.value_dim,)
            shapes["linear_attn.A_log"] = shapes["linear_attn.dt_bias"] = (d.value_heads,)
            return shapes
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        gates = queries if self.architecture == "qwen3_5" else 0
        linear("self_attn.q_proj", queries + gates, self.width, self.attention_bias)
        linear("self_attn.k_proj", keys, self.width, self.attention_bias)
        linear("self_attn.v_proj", keys, self.width, self.attention_bias)
        linear("self_attn.o_proj", self.width, queries, self.output_bias)
        if self.architecture != "llama":
            shapes["self_attn.q_norm.weight"] = shapes["self_attn.k_norm.weight"] = (self.head_dim,)
        return shapes


def _generic(config: Mapping[str, Any], generic: Generic) -> ModelSpec:
    limits = (config.get(key) for key in _LIMIT_KEYS)
    positions = int(next(filter(None, limits), 2**17))  # a state-space model has no limit
    return ModelSpec(
        "generic",
        0,
        0,
        0,
        (),
        0,
        1,
        0,
        0,
        positions,
        False,
        False,
        False,
        False,
        Rope(()),
        None,
        generic=generic,
    )


def _read(architecture: Architecture, config: Mapping[str, Any]) -> ModelSpec:
    def size(key: str, default: int | None = None) -> int:
        value = config[key] if default is None else config.get(key) or default
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"{key} is {value!r}")
        return value

    quantization = Quantization.from_config(config)
    if config.get("hidden_act", "silu") != "silu":
        raise ArchitectureError(f"the activation {config['hidden_act']!r} is not supported")
    hybrid = architecture == "qwen3_5"
    interval = size("full_attention_interval", 4) if hybrid else 1
    recurrent = tuple((n + 1) % interval != 0 for n in range(size("num_hidden_layers")))
    kinds = ["linear_attention" if layer else "full_attention" for layer in recurrent]
    if (config.get("layer_types") or kinds) != kinds or config.get("use_sliding_window"):
        raise ArchitectureError("layers with a sliding window are not supported")
    family, experts = str(config["model_type"]), None
    if "moe" in family:
        if config.get("mlp_only_layers") or config.get("decoder_sparse_step", 1) != 1:
            raise ArchitectureError("dense layers among those with experts are not supported")
        count = size("num_experts" if "num_experts" in config else "num_local_experts")
        sizes = size("num_experts_per_tok"), size("moe_intermediate_size")
        experts = Experts(count, *sizes, bool(config.get("norm_topk_prob", hybrid)))
        mlp_width = size("shared_expert_intermediate_size") if hybrid else 0
    else:
        mlp_width = size("intermediate_size")
    if all(recurrent):
        raise ValueError("no layer has attention")
    heads = size("num_attention_heads")
    head_dim = size("head_dim", size("hidden_size") // heads)
    rope = Rope.from_config(config, head_dim, partial=0.25 if hybrid else 1.0)
    positions = max(size("max_position_embeddings"), rope.stretched_positions)
    # Within its window, the first Mistral is a Llama.
    window = size("sliding_window", positions) if family == "mistral" else positions
    delta_keys = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
    return ModelSpec(
        architecture=architecture,
        vocab=size("vocab_size"),
        width=size("hidden_size"),
        mlp_width=mlp_width,
        recurrent_layers=recurrent,
        heads=heads,
        kv_heads=size("num_key_value_heads", heads),
        head_dim=head_dim,
        norm_eps=float(config.get("rms_norm_eps", 1e-6)),
        max_positions=min(positions, window),
        tied=bool(config.get("tie_word_embeddings")),
        attention_bias=bool(config.get("attention_bias")) or family == "qwen2",
        output_bias=bool(config.get("attention_bias")) and family != "qwen2",
        mlp_bias=bool(config.get("mlp_bias")),
        rope=rope,
        delta=DeltaNet(*(size(f"linear_{key}") for key in (*delta_keys, "conv_kernel_dim")))
        if any(recurrent)
        else None,
        experts=experts,
        quantization=quantization,
    )
