"""DeepSeek-V4's attention on its own weights, with windows, entries and choices kept inside each document."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Attention, apply_rotary_pos_emb

from stagerun.models.attention import current_decode_batch, document_lengths
from stagerun.models.families.deepseek_v4.compression import EntrySpan, compress
from stagerun.models.families.indexer_loss import IndexerLoss, metrics_by_token

# Queries go in blocks, each with the keys that its windows reach, so that no score matrix is a square.
_BLOCK = 128


class _Index(NamedTuple):
    """The indexer's view of one document."""

    queries: Tensor
    head_weights: Tensor
    keys: Tensor


class PackedAttention(DeepseekV4Attention):
    loss: IndexerLoss | None = None

    @property
    def indexer(self) -> Any:
        return getattr(self.compressor, "indexer", None)

    def forward(
        self, hidden_states: Tensor, position_embeddings: dict[str, tuple[Tensor, Tensor]], **_: Any
    ) -> tuple[Tensor, None]:
        hidden, decode_batch, lengths = hidden_states, current_decode_batch(), list(document_lengths())
        starts = [chunk.start for chunk in decode_batch.chunks] if decode_batch else [0] * len(lengths)
        spans = tuple(map(EntrySpan, starts, lengths))
        pasts = decode_batch.pasts(self, *self._cache_bytes(hidden.dtype)) if decode_batch else []
        cos, sin = position_embeddings[self.rope_layer_type]

        latent = self.q_a_norm(self.q_a_proj(hidden))
        queries = self.q_b_norm(self.q_b_proj(latent).unflatten(-1, (-1, self.head_dim)))
        queries = apply_rotary_pos_emb(queries, cos, sin, unsqueeze_dim=2)[0].split(lengths)
        keys = apply_rotary_pos_emb(self.kv_norm(self.kv_proj(hidden))[None], cos, sin)[0, 0]
        windows = list(keys.split(lengths))
        for number, past in enumerate(pasts):
            windows[number] = torch.cat([past.get(self, keys[:0]), windows[number]])
            past[self] = windows[number][-self.sliding_window :].clone()
        entries = (
            compress(self.compressor, hidden, spans, pasts) if self.compressor else [keys[:0]] * len(spans)
        )
        # The indexer's inputs are detached, so that its loss trains nothing else.
        indexes = self._indexes(hidden.detach(), latent.detach(), cos, sin, spans, pasts)

        documents = zip(spans, queries, windows, entries, indexes, strict=True)
        output = torch.cat([block for document in documents for block in self._attend(*document)])[None]
        # Keys are also the values, so the output has to be rotated back.
        output = apply_rotary_pos_emb(output, cos, -sin, unsqueeze_dim=2)
        grouped = output.reshape(*hidden.shape[:2], self.config.o_groups, -1)
        return self.o_b_proj(self.o_a_proj(grouped).flatten(2)), None

    def _indexes(
        self,
        hidden: Tensor,
        latent: Tensor,
        cos: Tensor,
        sin: Tensor,
        spans: tuple[EntrySpan, ...],
        pasts: list,
    ) -> list[_Index | None]:
        if not (indexer := self.indexer):
            return [None] * len(spans)
        lengths, scorer = [span.length for span in spans], indexer.scorer
        with torch.set_grad_enabled(torch.is_grad_enabled() and bool(self.loss)):
            queries = indexer.q_b_proj(latent).unflatten(-1, (-1, indexer.head_dim))
            queries = apply_rotary_pos_emb(queries, cos, sin, unsqueeze_dim=2)[0].float()
            weights = scorer.weights_proj(hidden)[0].float() * scorer.weights_scaling
            keys = [it.float() for it in compress(indexer, hidden, spans, pasts)]
            return list(map(_Index, queries.split(lengths), weights.split(lengths), keys))

    def _attend(
        self, span: EntrySpan, queries: Tensor, window: Tensor, entries: Tensor, index: _Index | None
    ) -> Iterator[Tensor]:
        """Each block's output. `window` ends with the span's own keys."""
        loss = self.loss if self.training else None
        rate = self.compressor.compress_rate if self.compressor else span.end + 1
        positions = torch.arange(span.end - len(window), span.end, device=queries.device)
        for first in range(0, span.length, _BLOCK):
            rows = slice(first, min(span.length, first + _BLOCK))
            shift = len(window) - span.length
            near = slice(max(0, rows.start + shift - self.sliding_window + 1), rows.stop + shift)
            own = positions[rows.start + shift : near.stop, None]
            distances = own - positions[near]
            complete = (span.start + rows.stop) // rate
            seen = torch.arange(complete, device=own.device) < (own + 1) // rate
            if index:
                scores = self._index_scores(index, rows, complete)
                selected = self._select(scores.detach(), seen, -(-span.end // rate))
                seen = seen if loss and loss.warms_up else selected
            keys = torch.cat([entries[:complete], window[near]])
            allowed = torch.cat([seen, (distances >= 0) & (distances < self.sliding_window)], 1)
            logits = (queries[rows] @ keys.T).float() * self.scaling
            logits = logits.masked_fill(~allowed[:, None], -torch.inf)
            logits = torch.cat([logits, self.sinks.float()[:, None].expand(len(own), -1, 1)], -1)
            if index and loss:
                loss.add(
                    metrics_by_token(scores, logits.detach().log_softmax(-1)[..., :complete], seen, selected)
                )
            weights = F.dropout(logits.softmax(-1)[..., :-1], self.attention_dropout, self.training)
            yield weights.to(keys.dtype) @ keys

    def _index_scores(self, index: _Index, rows: slice, entries: int) -> Tensor:
        by_head = (index.queries[rows] @ index.keys[:entries].T).relu() * self.indexer.scorer.softmax_scale
        return (by_head * index.head_weights[rows, :, None]).sum(1)

    def _select(self, scores: Tensor, seen: Tensor, candidates: int) -> Tensor:
        if scores.shape[1] <= self.indexer.index_topk:
            return seen
        # topk breaks ties by the row's length, so the row is padded to the length that transformers has.
        row = F.pad(
            scores.masked_fill(~seen, -torch.inf), (0, candidates - scores.shape[1]), value=-torch.inf
        )
        best = row.topk(self.indexer.index_topk).indices
        return torch.zeros_like(row, dtype=torch.bool).scatter_(1, best, True)[:, : scores.shape[1]] & seen

    def _cache_bytes(self, dtype: torch.dtype) -> tuple[int, float]:
        """The cache's fixed bytes for a row, and its bytes for each token."""
        compressors = list(filter(None, (self.compressor, self.indexer)))
        tails = sum(2 * it.position_bias.numel() * (2 if self.indexer else 1) for it in compressors)
        entries = sum(it.head_dim / it.compress_rate for it in compressors)
        return (self.sliding_window * self.head_dim + tails) * dtype.itemsize, entries * dtype.itemsize
