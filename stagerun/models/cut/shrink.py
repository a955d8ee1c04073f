"""A config of the same architecture and depth, but small enough to run in a moment.

What depends on length, such as a window, shrinks too, so that a few tokens are enough to exercise it.
"""

import copy
import re
from collections.abc import Iterator
from typing import Any

from stagerun.models.wrappers import TOWER

VOCABULARY = 128
_HEADS = (
    "num_attention_heads",
    "n_head",
    "n_heads",
    "num_heads",
    "attention_heads",
    "decoder_attention_heads",
)
_WIDTHS = ("hidden_size", "n_embd", "d_model", "n_embed", "emb_dim", "dim")
_CEILINGS = {
    r"vocab_size|vocab_size_per_layer_input|unpadded_vocab_size": VOCABULARY,
    r"\w*(intermediate_size\w*|ffn_dim|ffn_hidden_size)|n_inner|d_inner|dff|d_ff|dim_ff": 32,
    r"(moe_|decoder_)?num_(local_|routed_)?experts|n_routed_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts": 2,
    r"n_group|topk_group|num_expert_groups?|num_limited_groups|mamba_n_?groups|n_groups|o_groups": 1,
    r"\w+_lora_rank|(mamba_)?chunk_size|mamba_d_state|state_size|ssm_state_size": 16,
    r"linear_num_(\w+_)?heads|compressed_sparse_attention|index_kpool": 2,
    r"heavily_compressed_attention": 5,
    # With fewer heads, an indexer's ReLU would tie many scores at zero.
    r"index_n_heads": 16,
    r"sliding_window(_size)?|attention_chunk_size|(attention_|keep_)?window_size|floor_scale|index_topk": 4,
    r"original_max_position_embeddings": 8,
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len|max_target_positions": 128,
    r"attn_logit_softcapping": 0.3,
    # With more sparsity, so few units stay active that rounding changes the gradients by percents.
    r"activation_sparsity_pattern": 0.5,
    r"\w*(drop(out)?|pdrop|dropout_prob|dropout_rate|jitter_noise|drop_path_rate)": 0.0,
}


def shrunken(config: Any) -> Iterator[Any]:
    """Candidate configs, smallest first. No single rule keeps every architecture's sizes consistent."""
    # Some rotary settings depend on a head's size, and some models on their number of heads.
    for divisor in (8, 1, None):
        settings = _with_fitting_tower(_shrink(config.to_dict(), divisor), config)
        # Some configs refer to a tower's layers by number, and then need its full depth.
        for candidate in (_with_shallow_towers(settings), settings):
            try:
                small = type(config).from_dict(copy.deepcopy(candidate))
            except Exception:
                continue
            yield small
            break


def _with_shallow_towers(settings: dict[str, Any], is_tower: bool = False) -> dict[str, Any]:
    shallow = {
        name: _with_shallow_towers(value, bool(TOWER.search(str(name)))) if isinstance(value, dict) else value
        for name, value in settings.items()
    }
    depths = [key for key in ("num_hidden_layers", "depth", "num_blocks") if is_tower and key in settings]
    # Qwen3-VL takes features from several of its tower's layers.
    taps = list(range(len(settings.get("deepstack_visual_indexes") or ())))
    return (
        shallow | dict.fromkeys(depths, len(taps) or 1) | ({"deepstack_visual_indexes": taps} if taps else {})
    )


def _with_fitting_tower(settings: dict[str, Any], config: Any) -> dict[str, Any]:
    """Qwen's towers state the text model's width themselves, and have windows that count pixels."""
    vision, text = settings.get("vision_config") or {}, settings.get("text_config") or {}
    key = "hidden_size" if "embed_dim" in vision else "out_hidden_size"
    if key not in vision or "hidden_size" not in text:
        return settings
    window = {"window_size": config.vision_config.window_size} if "window_size" in vision else {}
    return settings | {"vision_config": vision | window | {key: text["hidden_size"]}}


def _shrink(settings: dict[str, Any], divisor: int | None) -> dict[str, Any]:
    small = {name: _shrink_one(str(name), value, divisor) for name, value in settings.items()}
    heads = next((settings[name] for name in _HEADS if _is_count(settings.get(name))), None)
    width = next((settings[name] for name in _WIDTHS if _is_count(settings.get(name))), None)
    if not divisor or not width:
        return small
    heads_share_width = heads and not width % heads and settings.get("head_dim") in (None, width // heads)
    new_width = min(width, 2 * _divided(width // heads, divisor) if heads and heads_share_width else 32)
    for name, value in settings.items():
        if not _is_count(value):
            continue
        if re.fullmatch(r"\w*(key_value|kv)_(n_)?heads|\w*attention_heads|n(um)?_heads?", name):
            small[name] = min(value, 2 if value == heads or "attention" in name else 1)
        elif value == width and small[name] == value and re.search("size|dim|width|emb|d_model", name):
            small[name] = new_width
    # Gemma 4's global layers have their own number of key heads.
    for own in (small.get("per_layer_config") or {}).values():
        own |= {"num_key_value_heads": 1} if "num_key_value_heads" in own else {}
    _fit_state_space(settings, small, new_width)
    return small


def _divided(size: int, divisor: int) -> int:
    return size // divisor if size >= 64 and not size % (2 * divisor) else size


def _fit_state_space(settings: dict[str, Any], small: dict[str, Any], width: int) -> None:
    """A state-space layer's heads must add up to its inner width."""
    inner = width * (settings.get("mamba_expand") or settings.get("expand") or 1)
    if settings.get("mamba_d_ssm"):
        small["mamba_d_ssm"] = inner
    for count, size in (("mamba_n_heads", "mamba_d_head"), ("mamba_num_heads", "mamba_head_dim")):
        if count in settings:
            small[count], small[size] = 2, inner // 2
    if "expand" in settings and "head_dim" in settings and "num_heads" in settings:
        small["num_heads"], small["head_dim"] = 2, inner // 2


def _shrink_one(name: str, value: Any, divisor: int | None) -> Any:
    if isinstance(value, dict):
        return _shrink(value, divisor)
    if re.search(r"token_(id|index)$|^(pad|bos|eos|unk|mask)_index$", name) and value is not None:
        ids = [
            token if not _is_count(token) or token < VOCABULARY else VOCABULARY - 1 - len(name)
            for token in _listed(value)
        ]
        return ids if isinstance(value, list) else ids[0]
    if re.search(r"head_dim$|^(kv_channels|head_size|rotary_dim)$", name) and _is_count(value):
        return _divided(value, divisor or 1)
    for pattern, ceiling in _CEILINGS.items():
        if re.fullmatch(pattern, name) and all(type(item) in (int, float) for item in _listed(value)):
            capped = [type(item)(min(item, ceiling)) for item in _listed(value)]
            return capped if isinstance(value, list) else capped[0]
    return value


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0
