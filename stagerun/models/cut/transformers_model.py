"""Cuts a model without rewriting its forward.

Every stage runs the model's own forward from the token ids. For that call its list holds stand-in layers:
those before the stage pass their input on, the stage's first swaps the received tensor in, and the one after
its last ends the call. Parameters keep their global names.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from stagerun.common.transfer import integers_on
from stagerun.data.samples import EMPTY, Pack, SharingPack
from stagerun.models import attention, capture, compiling
from stagerun.models.cut import frozen
from stagerun.models.cut.carried import Carrier, TokenForm, arguments_of, from_wire, to_wire
from stagerun.models.cut.rank_model import RankModel, Work, persistent_buffers
from stagerun.models.cut.skeleton import Reached, Skeleton, is_remote, layer_input, model_inputs, stand_in
from stagerun.models.cut.slots import Slot, Slots
from stagerun.models.head import Head, chunk_rows
from stagerun.models.kernels import fast_linear
from stagerun.models.kv_cache import DecodeBatch
from stagerun.models.pooling import pool
from stagerun.models.seeds import seed_by
from stagerun.models.shared_prefixes import SharedPrefixes, without_repeats
from stagerun.models.side_loss import SideLoss, with_gradient_of

# Packs are computed at their own length, rounded up so that kernels see few shapes.
LENGTH_STEP = 32
# So are the head's rows in bf16. oneDNN keeps a kernel for each count, and memory would creep up.
_HEAD_STEP = 16


@dataclass(frozen=True)
class _Call:
    """One call of the model's forward: for a pack, or for one document."""

    span: range
    received: Sequence[Tensor]
    """The hidden state, and then what is carried with it. The first stage gets nothing."""
    lengths: tuple[int, ...]
    """Of its documents, and then of any padding."""
    documents: int
    key: tuple[int, ...]
    step_tokens: int
    step_weight: float
    watch: capture.Watch | None
    decode_batch: DecodeBatch | None = None
    shared: SharedPrefixes | None = None
    whole: Pack | None = None
    """With `shared`: the pack with its repeats."""
    is_first: bool = True
    """Of its microbatch. The backward pass comes to that call last."""


class _Pooling(Exception):
    """Ends a model's forward at its last hidden states."""

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


def _predictors(work: Work) -> np.ndarray:
    return np.flatnonzero(work.inputs.labelled) - 1 if work.predictors is None else work.predictors


def _end_at_hidden_states(_: nn.Module, __: Any, output: Any) -> None:
    raise _Pooling(output[0])


def _detach_padding(padding: int, _: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return torch.where(args[0][..., None] == padding, output.detach(), output)


class TransformersRankModel(RankModel):
    """Takes over the skeleton's model. Its parameters stay on the meta device until they are loaded."""

    def __init__(
        self,
        skeleton: Skeleton,
        cut: list[range],
        stages: list[int],
        device: torch.device,
        budget: int,
        *,
        sharded: bool = False,
        recomputed: Container[int] = (),
        gives_losses: bool = False,
        side_losses: Sequence[SideLoss] = (),
    ) -> None:
        super().__init__(stages, len(cut), device, budget, sharded)
        self._recomputed = recomputed
        self.around_layer: Callable[[int, nn.Module, Callable[[], Any]], Any] = lambda _, __, run: run()
        """It gets a layer's index, the layer, and the call to make."""
        self.side_losses = list(side_losses)
        self.model = skeleton.model
        self.skeleton = skeleton
        self.filler = EMPTY
        self.unused = skeleton.route.unused
        self.runs_layers_once = skeleton.route.packed
        self.layers = {index: skeleton.layers[index] for stage in stages for index in cut[stage]}
        self._cut = cut
        self._compiled: dict[int, Callable[..., Any]] = {}
        self._compiled_for_training = False
        self._slots = Slots(skeleton)
        self.gives_losses = gives_losses
        """If set, the last stage gives each label's loss in place of its logits."""
        self.head = Head(None if skeleton.pooling else self.model.get_output_embeddings())
        self._captures_head = False
        self._first_trained = -1
        """The first layer in which anything trains. The entry counts as -1."""
        around = {module for module in skeleton.entry_modules if skeleton.layers in set(module.modules())}
        self._entry_only = skeleton.entry_modules - around
        if skeleton.pooling:
            skeleton.backbone.register_forward_hook(_end_at_hidden_states)
        self.carried_forms: dict[int, TokenForm] = {}
        """By their numbers in the route. A stage learns those that it makes, when it first runs."""
        skeleton.drop_towers(device)
        self._drop_other_ends()
        self._slots.arrange(self.layers)

    def forward(self, stage: int, work: Work, *received: Tensor) -> Any:
        """The tensors for the next stage. On the last, logits, losses, or each document's vector."""
        if not (self.training and self._cut[stage].start <= self._first_trained):
            return self._forward(stage, work, received)
        # Nothing before this stage trains, so the backward pass ends inside it, or at its output.
        outputs = self._forward(stage, work, [tensor.detach() for tensor in received])
        return frozen.joined(outputs, received)

    def _forward(self, stage: int, work: Work, received: Sequence[Tensor]) -> Any:
        pack, span = work.inputs, self._cut[stage]
        call = _Call(
            span,
            from_wire(received, self._forms(span.start)) if self._crossing(span.start) else received,
            pack.lengths,
            len(pack.lengths),
            work.key,
            work.step_tokens,
            work.step_weight,
            work.watch,
        )
        if isinstance(pack, DecodeBatch):
            outputs = self._call(replace(call, decode_batch=pack), pack.tokens, pack.positions, None)
        elif self._shares(pack):
            outputs = self._run_shared(pack, call)
        elif self.skeleton.route.packed:
            outputs = self._run_packed(pack, call, _predictors(work))
        else:
            outputs = self._run_apart(pack, call, _predictors(work), work.documents)
        if self._crossing(span.stop):
            return to_wire(outputs)
        # FSDP hooks what a module returns, and a hook on a view can be lost.
        output = outputs[0].clone() if self.sharded else outputs[0]
        return output if stage == self.count - 1 else (output,)

    @torch.no_grad()
    def learn_carried_forms(self, gather: Callable[[Any], list[Any]]) -> None:
        """Runs one token through each stage in turn, since a rank must know the size of what it receives."""
        training = self.training
        self.eval()
        for stage in range(self.count - 1):
            if stage in self.stages:
                likes = self.boundary(stage - 1) if stage else ()
                self(stage, Work(EMPTY), *(torch.zeros_like(it[:1], device=self.device) for it in likes))
            for forms in gather(self.carried_forms):
                self.carried_forms |= forms
        self.train(training)

    def learn_where_training_starts(self, gather: Callable[[int], list[int]]) -> None:
        at_entry = {it for module in self.skeleton.entry_modules for it in module.parameters(recurse=False)}
        own = [len(self.skeleton.layers)]
        for name, (parameter, _) in self.trained.items():
            if (index := self.layer_of(name)) is not None:
                own.append(index)
            elif parameter in at_entry:
                own.append(-1)
        first = min(gather(min(own)))
        # The first layer's stage has its backward pass in any case.
        self._first_trained = first or -1

    @contextlib.contextmanager
    def generating(self, positions: int) -> Iterator[None]:
        """In the midst of training: it gives logits, for rows of up to so many tokens."""
        before = self.gives_losses, self.budget, self._compiled
        self.gives_losses, self.budget, self._compiled = False, max(self.budget, positions), {}
        fast_linear.set_generating(self, True)
        try:
            yield
        finally:
            fast_linear.set_generating(self, False)
            self.gives_losses, self.budget, self._compiled = before

    def capture(self, names: set[str]) -> None:
        capture.attach((it for it in self.model.named_modules() if not isinstance(it[1], Slot)), names)
        self._captures_head = any(
            self.model.get_submodule(name) is self.head.module
            for name in names
            if not self.skeleton.is_in_layer(name)
        )

    def compile_layers(self, training: bool) -> None:
        self._compiled = {index: compiling.compiled(layer) for index, layer in self.layers.items()}
        self._compiled_for_training = training
        # On a CPU the loss gains nothing. And its kernels depend on the first pack that a job meets.
        self.head.compiles_loss = (
            self.device.type == "cuda" and not torch.are_deterministic_algorithms_enabled()
        )

    def forget_compiled_layers(self) -> None:
        self._compiled = {}

    def layer_of(self, name: str) -> int | None:
        if not self.skeleton.is_in_layer(name):
            return None
        return int(name.removeprefix(f"{self.skeleton.layers_name}.").partition(".")[0])

    @property
    def compute_dtype(self) -> torch.dtype:
        return self.skeleton.dtype

    def hidden_matrices(self) -> list[str]:
        return [name for name in super().hidden_matrices() if self.skeleton.is_in_layer(name)]

    def without_layers(self) -> Tensor:
        """The logits of the model's forward on one token, with every layer passing its input on."""
        token = self._tensor(np.zeros((1, 1)))
        with self.showing({}), attention.documents((1,)):
            return self._logits(model_inputs(token, token if self.skeleton.route.packed else None))

    def boundary(self, stage: int) -> tuple[Tensor, ...]:
        forms = self._forms(self._cut[stage].stop)
        likes = [torch.empty(self.budget, *form.shape, dtype=form.dtype, device="meta") for form in forms]
        return to_wire(likes) if len(likes) > 1 else tuple(likes)

    def rows_used(self, work: Work) -> int:
        step = LENGTH_STEP if self.skeleton.route.packed else 1
        pack = work.inputs
        length = len(np.unique(pack.sources)) if self._shares(pack) else len(pack)
        rounded = -(-length // step) * step
        return rounded if length > self.budget else min(self.budget, rounded) or 1

    def tied_table(self) -> str | None:
        table = self.model.get_input_embeddings()
        # A model's own code may read the table in any way.
        if self.sharded or is_remote(self.model) or not isinstance(table, nn.Embedding):
            return None
        names = (
            name for name in self.tied & self.trained.keys() if self.trained[name].parameter is table.weight
        )
        return next(names, None)

    def tokens_looked_up(self, works: Sequence[Work]) -> np.ndarray:
        """Packs are padded with token 0, and some models put their padding token in an image's place."""
        padding = getattr(self.model.config.get_text_config(), "pad_token_id", None) or 0
        always = [0, padding % len(self.model.get_input_embeddings().weight)]
        return np.concatenate([always, *(work.inputs.tokens for work in works)])

    def stored_buffers(self) -> dict[str, Tensor]:
        return persistent_buffers(self.model)

    def use_sparse_embedding(self) -> None:
        """Each pack then adds only the rows that it used, and builds no gradient of the whole table."""
        main = self.model.get_input_embeddings()
        if not (self.is_first and isinstance(main, nn.Embedding)):
            return
        # Gemma has a second table, for its per-layer inputs, that is larger than the first.
        tables = [it for it in self._entry_only if isinstance(it, nn.Embedding) and it is not main]
        for table in [main, *(it for it in tables if it.embedding_dim > main.embedding_dim)]:
            table.sparse = True
            if table.padding_idx is not None and table.weight.requires_grad:
                # torch's own way of leaving that row out makes the host wait for the GPU.
                table.register_forward_hook(functools.partial(_detach_padding, table.padding_idx))
                table.padding_idx = None

    @contextlib.contextmanager
    def showing(self, layers: Mapping[int, nn.Module]) -> Iterator[None]:
        self._slots.arrange(layers)
        try:
            yield
        finally:
            self._slots.arrange(self.layers)

    def _crossing(self, first_layer: int) -> list[int]:
        """The numbers of what is carried into the stage that begins with this layer."""
        carried = self.skeleton.route.carried if first_layer else ()
        return [number for number, it in enumerate(carried) if it.crosses(first_layer)]

    def _forms(self, first_layer: int) -> list[TokenForm]:
        like = self.skeleton.hidden.movedim(self.skeleton.token_axis, 0)
        hidden = TokenForm(like.shape[1:], torch.float32 if self.skeleton.route.fp32_stream else like.dtype)
        return [hidden, *(self.carried_forms[number] for number in self._crossing(first_layer))]

    def _run_packed(self, pack: Pack, call: _Call, predictors: np.ndarray) -> list[Tensor]:
        length = self.rows_used(Work(pack))
        padding = length - len(pack)
        positions = np.concatenate([*map(np.arange, pack.lengths), np.zeros(padding, int)])
        received = [_with_length(tensor, length) for tensor in call.received]
        call = replace(call, received=received, lengths=(*pack.lengths, padding) if padding else pack.lengths)
        return self._call(call, np.pad(pack.tokens, (0, padding)), self._tensor(positions), predictors)

    def _shares(self, pack: Any) -> bool:
        return self.skeleton.route.shares_prefixes and isinstance(pack, SharingPack)

    def _run_shared(self, pack: SharingPack, call: _Call) -> list[Tensor]:
        computed, places, lengths = without_repeats(pack.sources, pack.lengths)
        length = self.rows_used(Work(pack))
        padding = length - len(computed)
        call = replace(
            call,
            received=[_with_length(tensor, length) for tensor in call.received],
            lengths=(*lengths, padding) if padding else tuple(lengths),
            shared=SharedPrefixes.of(places, pack.lengths, padding, LENGTH_STEP, self.device),
            whole=pack,
        )
        positions = np.concatenate([*map(np.arange, pack.lengths)])
        tokens, positions = (np.pad(it[computed], (0, padding)) for it in (pack.tokens, positions))
        return self._call(call, tokens, self._tensor(positions), places[_predictors(Work(pack))])

    def _run_apart(self, pack: Pack, call: _Call, predictors: np.ndarray, least: int) -> list[Tensor]:
        outputs, start = [], 0
        for number in range(max(1, len(pack.lengths), least)):
            real = number < len(pack.lengths)
            # A document that only keeps the replicas in step must still be part of the graph.
            part = slice(start, start + pack.lengths[number]) if real else slice(0, 1)
            tokens = pack.tokens[part] if real else np.zeros(1)
            own = replace(
                call,
                received=[tensor[part] for tensor in call.received],
                lengths=(len(tokens),),
                documents=real,
                key=(*call.key, number),
                watch=call.watch and call.watch.document(number),
                is_first=not number,
            )
            inside = predictors[(part.start <= predictors) & (predictors < part.stop) & real] - part.start
            outputs.append([it if real else it[:0] for it in self._call(own, tokens, None, inside)])
            start = part.stop
        return [torch.cat(parts) for parts in zip(*outputs, strict=True)]

    def _call(self, call: _Call, tokens: Any, positions: Tensor | None, predictors: Any) -> list[Tensor]:
        """The tokens of a decode batch are on the device already, as are its predictors."""
        received = dict(zip(self._crossing(call.span.start), call.received[1:], strict=True))
        carrier = Carrier(self.skeleton.route.carried, not call.span.start, received)
        hidden = call.received[0] if call.received else None
        slots = self._slots.for_call(
            call.span, hidden, carrier, functools.partial(self._run_layer, call, carrier)
        )
        ids = tokens if call.decode_batch else self._tensor(tokens)
        inputs = model_inputs(ids[None], None if positions is None else positions[None])
        # Every stage runs what comes before the layers, and only the first has its weights.
        muted = frozenset(self._entry_only if call.span.start else ())
        watch = call.watch and replace(call.watch, padded=len(tokens), muted=muted)
        if not call.decode_batch:
            seed_by(self.device, *call.key)

        def forward() -> Tensor:
            with (
                self.showing(slots),
                attention.documents(call.lengths, call.decode_batch, call.shared),
                capture.watching(watch),
            ):
                return self._logits(inputs)

        try:
            if call.span.stop < len(self.skeleton.layers) or self.skeleton.pooling:
                return [forward()]
            return [self._through_head(forward, call, tokens, predictors)]
        except Reached as reached:
            sent = {number: carrier.values[number] for number in self._crossing(call.span.stop)}
            self.carried_forms |= {number: TokenForm(it.shape[1:], it.dtype) for number, it in sent.items()}
            return [reached.hidden.movedim(self.skeleton.token_axis, 0), *sent.values()]
        except _Pooling as last:
            return [self._pooled(last.hidden[0], tokens, call)]

    def _logits(self, inputs: dict[str, Any]) -> Tensor:
        # Squeezing costs the backward pass nothing, and indexing costs it a copy of the logits.
        return self.model(**inputs).logits.squeeze(0)

    def _through_head(
        self, forward: Callable[[], Tensor], call: _Call, tokens: np.ndarray, predictors: np.ndarray
    ) -> Tensor:
        batch, spare = call.decode_batch, 0
        if self.skeleton.dtype == torch.bfloat16 and not batch:
            spare = -len(predictors) % _HEAD_STEP
        positions = batch.predictors if batch else self._tensor(np.pad(predictors, (0, spare)))
        captured = call.watch and self._captures_head

        def logits() -> Tensor:
            return forward()[positions] if captured else self.head.logits(forward, positions)

        if not self.gives_losses:
            output = logits()
        else:
            if batch:
                targets = batch.targets
            else:
                following = call.whole.tokens[call.whole.labelled] if call.whole else tokens[predictors + 1]
                targets = self._tensor(np.pad(following, (0, spare)))
            if captured or not self.skeleton.route.chunks_head:
                output = self.head.losses(logits(), targets)
            else:
                rows = chunk_rows(self.model.config.get_text_config().vocab_size, self.device.type != "cpu")
                output = self.head.losses_in_chunks(
                    forward, self.without_layers, positions, targets, rows, call.step_weight
                )
        return output[:-spare] if spare else output

    def _pooled(self, hidden: Tensor, tokens: np.ndarray, call: _Call) -> Tensor:
        skeleton = self.skeleton
        pad_token = self.model.config.get_text_config().pad_token_id if skeleton.classifies else None
        lengths = call.lengths[: call.documents]
        if call.shared and call.whole:
            hidden, tokens, lengths = hidden[call.shared.spread], call.whole.tokens, call.whole.lengths
        vectors = pool(hidden, tokens, lengths, str(skeleton.pooling), pad_token)
        if not skeleton.classifies:
            return vectors
        with capture.watching(call.watch and replace(call.watch, lengths=None)):
            return self.model.score(vectors.to(self.model.score.weight.dtype)).float()

    def _run_layer(self, call: _Call, carrier: Carrier, index: int, args: Any, kwargs: dict[str, Any]) -> Any:
        if carrier.carried:
            args, kwargs = carrier.with_inputs(index, args, kwargs)
        if self.training and call.is_first:
            self._tell_after_backward(index, layer_input(args, kwargs))
        sides = self.side_losses if self.training else []
        fits_graph = sum(call.lengths) == self.budget and self.training == self._compiled_for_training
        fits_graph = fits_graph and not call.shared
        if call.decode_batch and self._compiled:
            fits_graph = compiling.takes_any_length(sum(call.lengths), args, kwargs)
        layer = self._compiled[index] if self._compiled and fits_graph else self.layers[index]
        recomputes = self.training and index in self._recomputed
        kwargs_again = carrier.with_own_mappings(kwargs) if recomputes else kwargs
        has_run = False

        def run(*args: Any) -> tuple[Any, list[Tensor | None]]:
            """Recomputation runs this again, outside the call that it belongs to."""
            nonlocal has_run
            own_kwargs, has_run = kwargs_again if has_run else kwargs, True
            if self.training:
                seed_by(self.device, *call.key, index)
            for side in sides:
                # A recomputation stops as soon as it has what it needs, and leaves its notes behind.
                side.forget()
            with attention.documents(call.lengths, call.decode_batch, call.shared):
                output = layer(*args, **own_kwargs)
            return output, [side.sums_of_last_layer(call.lengths[: call.documents]) for side in sides]

        def run_first() -> Any:
            if recomputes:
                return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False)
            return run(*args)

        output, sums = self.around_layer(index, self.layers[index], run_first)
        carrier.note_results(index, arguments_of(args, kwargs), output)
        return self._with_side_losses(output, sums, call, layer_input(args, kwargs)) if sides else output

    def _tell_after_backward(self, index: int, input: Tensor) -> None:
        """Autograd runs the latest operations first, so it reaches a layer's input after the whole layer."""
        if (tell := self.after_layer_backward) and input.requires_grad:
            input.register_hook(lambda _: tell(index))

    def _with_side_losses(self, output: Any, sums: list[Tensor | None], call: _Call, input: Tensor) -> Any:
        hidden = output if isinstance(output, Tensor) else output[0]
        alone = any(side.alone for side in self.side_losses)
        total = torch.zeros((), device=self.device, requires_grad=True)
        for side, own in zip(self.side_losses, sums, strict=True):
            if own is not None:
                loss = side.count(own / call.step_tokens)
                total = total + loss if side.alone or not alone else total
        if not any(it is not None and it.requires_grad for it in (hidden, *sums)):
            return output
        # FSDP gathers a layer's weights only when the backward pass reaches its output.
        hidden = with_gradient_of(total, hidden, input if alone and not self.sharded else None)
        return hidden if isinstance(output, Tensor) else (hidden, *output[1:])

    def _tensor(self, integers: np.ndarray) -> Tensor:
        return integers_on(self.device, integers)

    def _drop_other_ends(self) -> None:
        """Outside the layers, what runs before them is the first stage's, and the rest is the last's."""
        uses = self.skeleton.end_uses()
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        ends = {(parameter, at_entry) for _, _, parameter, at_entry in uses}
        kept = {parameter for parameter, at_entry in ends if (self.is_first if at_entry else self.is_last)}
        for module, leaf, parameter, _ in uses:
            if parameter not in kept:
                delattr(module, leaf)
                setattr(module, leaf, stand_in(parameter, self.device))
        if not (self.is_first and self.is_last):
            end_count = Counter(parameter for parameter, _ in ends)
            self.tied = {names[parameter] for parameter in kept if end_count[parameter] == 2}
            self.tied |= {name for name in self.stored_buffers() if not self.skeleton.is_in_layer(name)}


def _with_length(tensor: Tensor, length: int) -> Tensor:
    if len(tensor) >= length:
        return tensor[:length]
    return torch.cat([tensor, tensor.new_zeros(length - len(tensor), *tensor.shape[1:])])
