"""Lists the tensors of a GGUF file, and says which of the model's weights each one holds."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from handrail.checkpoint.merge import MergedWeights
from handrail.models.config import (
    Attention,
    DecoderLayer,
    ExpertLinear,
    GatedDeltaNet,
    Linear,
    Mixture,
    ModelConfig,
    RMSNorm,
    ShortConv,
)
from handrail.models.gguf import GGUFFacts


@dataclass(frozen=True)
class TensorSource:
    """One tensor of the file: some rows of the model's tensors `parts`, which are first put one under another."""

    name: str
    shape: tuple[int, ...]
    parts: tuple[str, ...]
    rows: NDArray[np.int64] | None = None  # None for all of them, in order
    columns: NDArray[np.int64] | None = None  # the order of the inputs, if llama.cpp wants another
    change: Callable[[NDArray[np.float32]], NDArray[np.float32]] | None = None  # applied to exact values
    is_exact: bool = False  # it stays in float32, as llama.cpp wants of norms, biases, routers and convolutions

    def select(self, parts: list[NDArray[Any]], group: int = 1) -> NDArray[Any]:
        """Return this tensor's share of the parts' values, in which a column may stand for a `group` of inputs."""
        flat = [part.reshape(-1, part.shape[-1]) if len(self.shape) > 1 else part for part in parts]
        joined = flat[0] if len(flat) == 1 else np.concatenate(flat)
        joined = joined if self.columns is None else joined[:, self.columns[::group] // group]
        return joined if self.rows is None else joined[self.rows]


def tensor_sources(model: ModelConfig, facts: GGUFFacts, weights: MergedWeights) -> list[TensorSource]:
    shape = (model.vocab_size, model.hidden_size)
    sources = [TensorSource("token_embd.weight", shape, (model.embeddings,)), _norm(facts.final_norm, model.norm)]
    if model.output in weights or facts.never_tied:
        sources.append(
            TensorSource("output.weight", shape, (model.output if model.output in weights else model.embeddings,))
        )
    for number, layer in enumerate(model.layers):
        sources += _layer(f"blk.{number}", layer, facts, weights)
    return sources


def _layer(block: str, layer: DecoderLayer, facts: GGUFFacts, weights: MergedWeights) -> Iterator[TensorSource]:
    attention, mlp = layer.attention, layer.mlp
    norms = {"attn_norm": layer.attention_norm, "post_attention_norm": layer.post_attention_norm}
    norms |= {facts.mlp_norm: layer.mlp_norm, "post_ffw_norm": layer.post_mlp_norm}
    linears: dict[str, Linear | None] = {}
    paired = {}
    if isinstance(attention, Attention):
        norms |= {"attn_q_norm": attention.q_norm, "attn_k_norm": attention.k_norm}
        if attention.joined:
            linears["attn_qkv"] = attention.q_proj
        else:
            linears |= {"attn_q": attention.q_proj, "attn_k": attention.k_proj, "attn_v": attention.v_proj}
        linears["attn_output"] = attention.o_proj
        if facts.adjacent_rope:
            paired = {"attn_q": attention.num_heads, "attn_k": attention.num_kv_heads}
    elif isinstance(attention, ShortConv):
        linears |= {"shortconv.in_proj": attention.in_proj, "shortconv.out_proj": attention.o_proj}
        shape = (attention.hidden_size, attention.conv_size)
        yield TensorSource(f"{block}.shortconv.conv.weight", shape, (attention.conv.name,), is_exact=True)
    else:
        yield from _delta_net(block, attention)
    if isinstance(mlp, Mixture):
        shape = (mlp.router.out_features, mlp.router.in_features)
        yield TensorSource(f"{block}.ffn_gate_inp.weight", shape, (mlp.router.weight_name,), is_exact=True)
        for name, linear in zip(("gate", "up", "down"), mlp.experts.modules(), strict=True):
            assert isinstance(linear, ExpertLinear)
            yield _experts(f"{block}.ffn_{name}_exps.weight", linear, weights)
        if mlp.shared and mlp.shared_gate:
            linears |= {"ffn_gate_shexp": mlp.shared.gate_proj, "ffn_up_shexp": mlp.shared.up_proj}
            linears["ffn_down_shexp"] = mlp.shared.down_proj
            gate = mlp.shared_gate
            yield TensorSource(
                f"{block}.ffn_gate_inp_shexp.weight", (gate.in_features,), (gate.weight_name,), is_exact=True
            )
    else:  # a joined ffn_up holds the gate too
        linears |= {"ffn_gate": None if mlp.joined else mlp.gate_proj, "ffn_up": mlp.up_proj, "ffn_down": mlp.down_proj}

    yield from (_norm(f"{block}.{name}", norm) for name, norm in norms.items() if norm)
    for name, each in linears.items():
        if each is None:
            continue
        rows = _adjacent_pairs(each.out_features, paired[name]) if name in paired else None
        yield TensorSource(f"{block}.{name}.weight", (each.out_features, each.in_features), (each.weight_name,), rows)
        if each.bias:
            yield TensorSource(f"{block}.{name}.bias", (each.out_features,), (each.bias_name,), rows, is_exact=True)


def _norm(name: str, norm: RMSNorm) -> TensorSource:
    change = (lambda weights: weights + np.float32(norm.offset)) if norm.offset else None
    return TensorSource(f"{name}.weight", (norm.size,), (f"{norm.name}.weight",), change=change, is_exact=True)


def _delta_net(block: str, layer: GatedDeltaNet) -> Iterator[TensorSource]:
    """Yield a Gated DeltaNet's tensors, with its value heads in llama.cpp's order.

    In transformers, the value heads of one key head are neighbours. In llama.cpp, they go round the key heads.
    """
    heads = np.arange(layer.num_value_heads).reshape(layer.num_key_heads, -1).T.ravel()
    values = (heads[:, None] * layer.value_dim + np.arange(layer.value_dim)).ravel()
    first_value = layer.channels - len(values)
    channels = np.concatenate([np.arange(first_value), first_value + values])
    for name, linear, rows, columns in (
        ("attn_qkv", layer.in_proj_qkv, channels, None),
        ("attn_gate", layer.in_proj_z, values, None),
        ("ssm_alpha", layer.in_proj_a, heads, None),
        ("ssm_beta", layer.in_proj_b, heads, None),
        ("ssm_out", layer.o_proj, None, values),
    ):
        shape = (linear.out_features, linear.in_features)
        yield TensorSource(f"{block}.{name}.weight", shape, (linear.weight_name,), rows, columns)
    shape = (layer.channels, layer.conv_size)
    yield TensorSource(f"{block}.ssm_conv1d.weight", shape, (layer.conv.name,), channels, is_exact=True)
    yield TensorSource(f"{block}.ssm_dt.bias", heads.shape, (layer.dt_bias.name,), heads, is_exact=True)
    yield TensorSource(
        f"{block}.ssm_a", heads.shape, (layer.a_log.name,), heads, change=lambda log: -np.exp(log), is_exact=True
    )
    yield _norm(f"{block}.ssm_norm", layer.norm)


def _experts(name: str, linear: ExpertLinear, weights: MergedWeights) -> TensorSource:
    shape = (linear.num_experts, len(linear.outputs), linear.in_features)
    apart = tuple(linear.of_expert(expert).weight_name for expert in range(linear.num_experts))
    if apart[0] in weights:
        return TensorSource(name, shape, apart)
    rows = np.arange(linear.num_experts)[:, None] * linear.out_features + np.array(linear.outputs)
    return TensorSource(name, shape, (linear.weight_name,), rows.ravel())


def _adjacent_pairs(outputs: int, heads: int) -> NDArray[np.int64]:
    """Return the order of outputs in which each one is followed by the one that RoPE pairs it with."""
    return np.arange(outputs).reshape(heads, 2, -1).swapaxes(1, 2).ravel()
