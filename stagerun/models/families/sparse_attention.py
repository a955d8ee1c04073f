"""DeepSeek-V3.2 and GLM-5: latent attention over the keys that an indexer chooses for each query.

It runs on the model's own weights, and a query chooses only among its own document's keys.
Queries go in blocks, which the backward pass computes again, so memory is linear in a document's length.
"""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as deepseek
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa as glm

from stagerun.models import attention
from stagerun.models.families.indexer_loss import IndexedFamily, IndexerLoss, metrics_by_token
from stagerun.models.kernels.masks import PackMask, Scoring
from stagerun.models.kernels.tiled import attend_tile
from stagerun.models.kv_cache import DecodeBatch

# Scores in one block, over all heads.
_CPU_SCORES, _GPU_SCORES = 2**23, 2**27
_LEAST_ROWS, _MOST_ROWS = 16, 512


class _Index(NamedTuple):
    """The indexer's view of some tokens, in fp32, with the tokens first."""

    queries: Tensor
    head_weights: Tensor
    keys: Tensor


class PackedSparseAttention(nn.Module):
    """A mixin for each model's attention class. A layer with no indexer reuses the previous choices."""

    loss: IndexerLoss | None = None
    rotate_index: Callable[..., tuple[Tensor, Tensor]]
    passes_choices_on: bool

    def forward(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        prev_topk_indices: Tensor | None = None,
        **_: Any,
    ) -> tuple[Tensor | None, ...]:
        rotated = self.qk_rope_head_dim
        latent_queries = self.q_a_layernorm(self.q_a_proj(hidden_states))
        queries = self.q_b_proj(latent_queries).unflatten(-1, (self.num_heads, -1)).transpose(1, 2)
        latent, key_tails = self.kv_a_proj_with_mqa(hidden_states).split([self.kv_lora_rank, rotated], -1)
        latent = self.kv_a_layernorm(latent)[:, None]
        query_tails, key_tails = deepseek.apply_rotary_pos_emb_interleave(
            queries[..., -rotated:], key_tails[:, None], *position_embeddings
        )
        queries = torch.cat([queries[..., :-rotated], query_tails], -1)
        # The indexer's inputs are detached, so that its loss trains nothing else.
        index = self._index(hidden_states.detach(), latent_queries.detach(), position_embeddings)
        earlier = None if index else prev_topk_indices[0]  # type: ignore[index]
        if decode_batch := attention.current_decode_batch():
            keys = torch.cat([latent, key_tails], -1)
            output, chosen = self._attend_to_cache(decode_batch, queries, keys, index, earlier)
        else:
            output, chosen = self._attend(queries, *self.expand_kv(latent, key_tails), index, earlier)
        output = self.o_proj(output.flatten(1)[None])
        return (output, None, chosen[None]) if self.passes_choices_on else (output, None)

    def _index(self: Any, hidden: Tensor, latent_queries: Tensor, rotation: Any) -> _Index | None:
        if not (indexer := self.indexer):
            return None
        width = indexer.qk_rope_head_dim
        with torch.set_grad_enabled(torch.is_grad_enabled() and bool(self.loss)):
            queries = indexer.wq_b(latent_queries).unflatten(-1, (indexer.n_heads, -1))
            keys = indexer.k_norm(indexer.wk(hidden))[:, :, None]
            turned = self.rotate_index(queries[..., :width], keys[..., :width], *rotation, unsqueeze_dim=2)
            queries = torch.cat([turned[0], queries[..., width:]], -1)[0]
            keys = torch.cat([turned[1], keys[..., width:]], -1)[0, :, 0]
            weights = indexer.weights_proj(hidden.to(indexer.weights_proj.weight.dtype))[0].float()
            return _Index(
                queries.float() * indexer.softmax_scale, weights * indexer.n_heads**-0.5, keys.float()
            )

    def _attend(
        self: Any, queries: Tensor, keys: Tensor, values: Tensor, index: _Index | None, earlier: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The output, and each query's chosen keys, counted from its document's start."""
        lengths, budget = attention.document_lengths(), self.config.index_topk
        loss = self.loss if self.training else None
        scoring = Scoring(self.scaling, self.attention_dropout if self.training else 0.0)
        dense = max(lengths) <= budget or bool(loss and loss.warms_up)
        if dense and not (index and loss):
            # The layers that would use the choices are dense too.
            none = torch.full((sum(lengths), budget), -1, dtype=torch.int32, device=queries.device)
            return self._attend_densely(queries, keys, values, scoring), none
        outputs, choices, start = [], [], 0
        for length in lengths:
            most = (_CPU_SCORES if queries.is_cpu else _GPU_SCORES) // (self.num_heads * length)
            count = min(_MOST_ROWS, max(_LEAST_ROWS, most))
            for first in range(start, start + length, count):
                rows = slice(first, min(start + length, first + count))
                past = slice(start, rows.stop)
                positions = torch.arange(first - start, rows.stop - start, device=queries.device)
                causal = torch.arange(rows.stop - start, device=queries.device) <= positions[:, None]
                own = index and _Index(index.queries[rows], index.head_weights[rows], index.keys[past])
                choices.append(_choose(own, causal, budget, length) if own else earlier[rows])  # type: ignore[index]
                selected = _as_mask(choices[-1], causal.shape[1])
                q, k, v = queries[:, :, rows], keys[:, :, past], values[:, :, past]
                if own and loss:
                    seen = causal if loss.warms_up else selected
                    loss.add(
                        _checkpointed(
                            _indexer_metrics, *own, q.detach(), k.detach(), self.scaling, seen, selected
                        )
                    )
                if not dense:
                    outputs.append(_checkpointed(attend_tile, q, k, v, selected, scoring)[0].transpose(0, 1))
            start += length
        output = self._attend_densely(queries, keys, values, scoring) if dense else torch.cat(outputs)
        return output, torch.cat(choices)

    def _attend_densely(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        mask, attend = (
            PackMask(attention.document_lengths(), queries.device),
            AttentionInterface()[attention.NAME],
        )
        return attend(self, queries, keys, values, mask, scoring.dropout, scoring.scale)[0][0]

    def _attend_to_cache(
        self: Any,
        batch: DecodeBatch,
        queries: Tensor,
        keys: Tensor,
        index: _Index | None,
        earlier: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """The cache has the latent keys, so the queries go into their space and the outputs out of it."""
        rank, plain_width = self.kv_lora_rank, self.qk_nope_head_dim
        keys, index_keys = batch.add(keys, index.keys[None, None].to(keys.dtype) if index else keys[..., :0])
        # Get the weight by calling the layer on an identity matrix, since it may be quantized or adapted.
        projection = self.kv_b_proj(torch.eye(rank, dtype=keys.dtype, device=keys.device))
        to_keys, to_values = projection.unflatten(1, (self.num_heads, -1)).split(
            [plain_width, self.v_head_dim], -1
        )
        absorbed = torch.einsum("htd,rhd->thr", queries[0, ..., :plain_width], to_keys)
        queries = torch.cat([absorbed, queries[0, ..., plain_width:].transpose(0, 1)], -1)
        outputs, choices = [], []
        for call in batch.calls():
            start, rows, length, end = call
            own = slice(start, start + rows * length)
            if index:
                causal = torch.arange(end, device=keys.device) <= batch.positions[own].view(rows, length, 1)
                parts = (it[own].unflatten(0, (rows, length)) for it in index[:2])
                view = _Index(*parts, index_keys[batch.places_seen(call)][:, :, 0].float())  # type: ignore[call-arg]
                chosen = _choose(view, causal, self.config.index_topk, end)
            else:
                chosen = earlier[own].unflatten(0, (rows, length))  # type: ignore[index]
            choices.append(chosen.flatten(0, 1))
            chosen = chosen[..., :end].flatten(0, 1)
            k = keys[batch.places(batch.slots[own, None], chosen.clamp(min=0))].transpose(1, 2)
            # The heads share their keys, so they are treated as several queries of one head.
            seen = (chosen >= 0)[:, None, None]
            outputs.append(
                attend_tile(queries[own, None], k, k[..., :rank], seen, Scoring(self.scaling))[:, 0]
            )
        return torch.einsum("thr,rhd->thd", torch.cat(outputs), to_values), torch.cat(choices)


def _checkpointed(function: Callable[..., Tensor], *args: Any) -> Tensor:
    return checkpoint(function, *args, use_reentrant=False) if torch.is_grad_enabled() else function(*args)


def _scores(index: _Index) -> Tensor:
    by_head = torch.einsum("...qhd,...kd->...qhk", index.queries, index.keys).relu()
    return (index.head_weights[..., None, :] @ by_head).squeeze(-2)


@torch.no_grad()
def _choose(index: _Index, causal: Tensor, budget: int, length: int) -> Tensor:
    """`budget` keys for each query, padded with -1. `length` is that of the document."""
    keys = causal.shape[-1]
    if keys <= budget:
        chosen = torch.arange(keys, device=causal.device).where(causal, -1)
    else:
        # topk breaks ties by the row's length, so the row is padded to the length that transformers has.
        row = F.pad(_scores(index).masked_fill(~causal, -torch.inf), (0, length - keys), value=-torch.inf)
        best = row.topk(budget)
        chosen = best.indices.masked_fill(best.values == -torch.inf, -1)
    return F.pad(chosen, (0, budget - chosen.shape[-1]), value=-1).int()


def _as_mask(chosen: Tensor, keys: int) -> Tensor:
    mask = torch.zeros(len(chosen), keys + 1, dtype=torch.bool, device=chosen.device)
    return mask.scatter_(1, chosen.long() + 1, True)[:, 1:]


def _indexer_metrics(
    index_queries: Tensor,
    head_weights: Tensor,
    index_keys: Tensor,
    queries: Tensor,
    keys: Tensor,
    scale: float,
    seen: Tensor,
    selected: Tensor,
) -> Tensor:
    logits = (queries[0] @ keys[0].mT).float().transpose(0, 1) * scale
    shares = logits.masked_fill(~seen[:, None], -torch.inf).log_softmax(-1)
    return metrics_by_token(_scores(_Index(index_queries, head_weights, index_keys)), shares, seen, selected)


class _Deepseek(PackedSparseAttention, deepseek.DeepseekV32Attention):
    rotate_index = staticmethod(deepseek.apply_rotary_pos_emb)
    passes_choices_on = False


class _Glm(PackedSparseAttention, glm.GlmMoeDsaAttention):
    rotate_index = staticmethod(glm.apply_rotary_pos_emb_interleave)
    passes_choices_on = True


class SparseAttention(IndexedFamily):
    packed_classes: ClassVar[dict[type, type]] = {
        deepseek.DeepseekV32Attention: _Deepseek,
        glm.GlmMoeDsaAttention: _Glm,
    }
    attention_class = PackedSparseAttention

    def carried_values(self, config: Any) -> int:
        return 2 * config.index_topk if "shared" in (getattr(config, "indexer_types", None) or ()) else 0
