"""Cuts a model without rewriting its forward.

Every stage runs the model's own forward from the token ids. For that call its list holds stand-in layers:
those before the stage pass their input on, the stage's first swaps the received tensor in, and the one after
its last ends the call. Parameters keep their global names.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stagerun.common.transfer import integers_on
from stagerun.data.samples import EMPTY, Pack
from stagerun.models import attention, capture
from stagerun.models.context_parallel import Context
from stagerun.models.cut import calls, frozen
from stagerun.models.cut.boundaries import Boundaries
from stagerun.models.cut.calls import LENGTH_STEP, Call
from stagerun.models.cut.carried import Carrier, TokenForm, from_wire, to_wire
from stagerun.models.cut.layer_runner import LayerRunner
from stagerun.models.cut.outputs import Outputs
from stagerun.models.cut.rank_model import RankModel, Work, persistent_buffers
from stagerun.models.cut.skeleton import Reached, Skeleton, drop_tensor, is_remote, model_inputs
from stagerun.models.cut.slots import Slot, Slots
from stagerun.models.experts import share
from stagerun.models.head import Head
from stagerun.models.kernels import cross_entropy, fast_linear, trial
from stagerun.models.kv_cache import DecodeBatch
from stagerun.models.seeds import seed_by
from stagerun.models.side_loss import SideLoss
from stagerun.models.vision.inputs import ImageInputs
from stagerun.models.weights.configs import max_positions

# A warm-up pack has few documents, since flash attention's backward pass adds 128 rows in fp32 for each.
_WARM_UP_LENGTH = 384


def _detach_padding(padding: int, _: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return torch.where(args[0][..., None] == padding, output.detach(), output)


class TransformersRankModel(RankModel):
    """One rank's stages. It changes the skeleton's model, whose parameters stay meta until loaded."""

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
        has_dropout: bool = False,
        experts: share.Share = share.ALL,
        context: Context | None = None,
    ) -> None:
        super().__init__(stages, len(cut), device, -(-budget // context.size) if context else budget, sharded)
        self.side_losses, self.context, self.experts = list(side_losses), context, experts
        for side in self.side_losses:
            side.context = context
        self.divided = share.divide(skeleton.model, experts)
        self.model = skeleton.model
        self.skeleton = skeleton
        self.filler = EMPTY
        self.unused = skeleton.route.unused
        self.runs_layers_once = skeleton.route.packed
        self.shares_in_training = skeleton.route.shares_prefixes and not has_dropout
        """With dropout, each row's copy of a prefix differs, so only evaluation can share it."""
        self.layers = {index: skeleton.layers[index] for stage in stages for index in cut[stage]}
        self._cut = cut
        self.layer_runner = LayerRunner(self, self.layers, recomputed)
        self.compiled_for_generating: dict[int, Callable[..., Any]] = {}
        """The compiled layers of `generating`, which do not depend on whether training has any."""
        self._slots = Slots(skeleton)
        self.gives_losses = gives_losses
        """If set, the last stage gives each label's loss in place of its logits."""
        self.head = Head(None if skeleton.pooling else self.model.get_output_embeddings())
        self._outputs = Outputs(skeleton, self.head, device)
        self._first_trained = -1
        """The first layer in which anything trains. -1 stands for the modules before the layers."""
        around = {module for module in skeleton.entry_modules if skeleton.layers in set(module.modules())}
        self._entry_only = skeleton.entry_modules - around
        images = skeleton.route.images
        self.images = ImageInputs(self.model, images, device) if images else None
        self.boundaries = Boundaries(skeleton, self.images)
        skeleton.drop_towers(device, self.is_first)
        self._drop_other_ends()
        self._slots.arrange(self.layers)

    def forward(self, stage: int, work: Work, *received: Tensor) -> Any:
        """The tensors for the next stage. The last stage returns logits, losses or pooled vectors."""
        if not (self.training and self._cut[stage].start <= self._first_trained):
            return self._forward(stage, work, received)
        # Nothing before this stage trains, so the backward pass ends inside it, or at its output.
        outputs = self._forward(stage, work, [tensor.detach() for tensor in received])
        return frozen.joined(outputs, received)

    def _forward(self, stage: int, work: Work, received: Sequence[Tensor]) -> Any:
        pack, span = work.inputs, self._cut[stage]
        if self.boundaries.has_more_than_hidden_states(span.start):
            received = from_wire(received, self.boundaries.forms(span.start))
        if isinstance(pack, DecodeBatch):
            outputs = self._run(span, calls.decoding(work, received))
        elif self.context:
            outputs = self._run(
                span, calls.divided(work, received, self.rows_used(work), self.context, self.device)
            )
        elif self.skeleton.route.packed:
            length, shares = self.rows_used(work), self._shares(pack)
            outputs = self._run(span, calls.packed(work, received, length, shares, self.device))
        else:
            by_document = [
                [it[:0] if call.is_filler else it for it in self._run(span, call)]
                for call in calls.one_by_one(work, received)
            ]
            outputs = [torch.cat(parts) for parts in zip(*by_document, strict=True)]
        if self.sharded and self.training and not stage and self.images and self.images.tower:
            # Every replica must give FSDP gradients for the tower, even if its pack has no image.
            outputs[0] = outputs[0] + 0 * sum(it.flatten()[0] for it in self.images.tower.trained)
        if self.boundaries.has_more_than_hidden_states(span.stop):
            return to_wire(outputs)
        # FSDP hooks what a module returns, and a hook on a view can be lost.
        output = outputs[0].clone() if self.sharded else outputs[0]
        return output if stage == self.count - 1 else (output,)

    def expect(self, works: Sequence[Work]) -> None:
        if self.images and self.images.tower:
            self.images.tower.expect(image for work in works for image in work.inputs.images)

    @torch.no_grad()
    def learn_carried_forms(self, gather: Callable[[Any], list[Any]]) -> None:
        """Runs one token through each stage in turn, since a rank must know the size of what it receives."""
        training = self.training
        self.eval()
        for stage in range(self.count - 1):
            if stage in self.stages:
                self._run_on_zeros(stage, Work(EMPTY))
            for forms in gather(self.boundaries.carried_forms):
                self.boundaries.carried_forms |= forms
        self.train(training)

    def warm_up(self, training: bool) -> None:
        """Runs a pack without labels forward through each stage, which starts every fast path's trial.

        The pack is one token or, for compiled layers, a full one. Sharded replicas must all call it.
        """
        was_training, pack = self.training, EMPTY
        self.train(training)
        if self.layer_runner.compiles_packs:
            longest = min(_WARM_UP_LENGTH, max_positions(self.model.config) or _WARM_UP_LENGTH)
            lengths = np.diff([*range(0, self.budget, longest), self.budget]).tolist()
            tokens = np.zeros(self.budget, int)
            pack = Pack(tokens, tokens > 0, tuple(lengths), (0,) * len(lengths))
        with trial.keeping_random_state(self.device), torch.set_grad_enabled(training):
            for stage in self.stages:
                self._run_on_zeros(stage, Work(pack, is_warm_up=True))
        for side in self.side_losses:
            side.take_sums()
        self.train(was_training)

    def _run_on_zeros(self, stage: int, work: Work) -> None:
        likes = self.boundary(stage - 1) if stage else ()
        received = [torch.zeros_like(it[: self.rows_used(work)], device=self.device) for it in likes]
        self(stage, work, *(it.requires_grad_(self.training and it.is_floating_point()) for it in received))

    def learn_where_training_starts(self, gather: Callable[[int], list[int]]) -> None:
        at_entry = {it for module in self.skeleton.entry_modules for it in module.parameters(recurse=False)}
        own, of_vision = [len(self.skeleton.layers)], tuple(f"{name}." for name in self.skeleton.vision)
        for name, (parameter, _) in self.trained.items():
            if (index := self.layer_of(name)) is not None:
                own.append(index)
            elif parameter in at_entry or name.startswith(of_vision):
                own.append(-1)
        first = min(gather(min(own)))
        # The stage with layer 0 runs its backward pass in any case.
        self._first_trained = first or -1

    @contextlib.contextmanager
    def generating(self, positions: int) -> Iterator[None]:
        """For generating during training: returns logits, for rows of up to `positions` tokens."""
        before = self.gives_losses, self.budget, self.layer_runner.compiled, self.context
        # Each rank generates rows of its own.
        self.gives_losses, self.budget, self.context = False, max(self.budget, positions), None
        self.layer_runner.compiled = self.compiled_for_generating
        fast_linear.set_generating(self, True)
        try:
            yield
        finally:
            fast_linear.set_generating(self, False)
            self.gives_losses, self.budget, self.layer_runner.compiled, self.context = before

    def capture(self, names: set[str]) -> None:
        capture.attach((it for it in self.model.named_modules() if not isinstance(it[1], Slot)), names)
        self._outputs.captures_head = any(
            self.model.get_submodule(name) is self.head.module
            for name in names
            if not self.skeleton.is_in_layer(name)
        )

    def compile_layers(self, training: bool) -> None:
        self.layer_runner.compile(training)
        # On a CPU the loss gains nothing. And it is not deterministic: torch picks kernels by timing.
        gains = self.device.type == "cuda" and not torch.are_deterministic_algorithms_enabled()
        if gains and self.is_last and self.gives_losses and not self.head.objective:
            sizes = min(self.budget, self._outputs.chunk_rows), self.model.config.get_text_config().vocab_size
            self.head.compiles_loss = cross_entropy.compiles_right(
                *sizes, self.compute_dtype, self.device, training
            )

    def forget_compiled_layers(self) -> None:
        self.layer_runner.compiled = {}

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
        forms = self.boundaries.forms(self._cut[stage].stop)
        likes = [torch.empty(self.budget, *form.shape, dtype=form.dtype, device="meta") for form in forms]
        return to_wire(likes) if len(likes) > 1 else tuple(likes)

    def rows_used(self, work: Work) -> int:
        step = LENGTH_STEP if self.skeleton.route.packed else 1
        pack = work.inputs
        length = len(pack) - (pack.repeated_tokens if self._shares(pack) else 0)
        length = -(-length // self.context.size) if self.context else length
        rounded = -(-length // step) * step
        return rounded if length > self.budget else min(self.budget, rounded) or 1

    def tied_table(self) -> str | None:
        table = self.model.get_input_embeddings()
        # Remote code could read any row of the table.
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
        """Makes the embedding's gradient sparse, so that a pack adds only the rows that it used."""
        main = self.model.get_input_embeddings()
        if not (self.is_first and isinstance(main, nn.Embedding)):
            return
        # Gemma has a second table, for its per-layer inputs, that is larger than the first.
        tables = [it for it in self._entry_only if isinstance(it, nn.Embedding) and it is not main]
        for table in [main, *(it for it in tables if it.embedding_dim > main.embedding_dim)]:
            table.sparse = True
            if table.padding_idx is not None and table.weight.requires_grad:
                # padding_idx would make the host wait for the GPU, so a hook drops that row's gradient.
                table.register_forward_hook(functools.partial(_detach_padding, table.padding_idx))
                table.padding_idx = None

    @contextlib.contextmanager
    def showing(self, layers: Mapping[int, nn.Module]) -> Iterator[None]:
        self._slots.arrange(layers)
        try:
            yield
        finally:
            self._slots.arrange(self.layers)

    def _shares(self, pack: Pack) -> bool:
        may = self.shares_in_training if self.training else self.skeleton.route.shares_prefixes
        return may and bool(pack.repeated_tokens)

    def _run(self, span: range, call: Call) -> list[Tensor]:
        """Calls the model's forward with only the layers of `span` in it."""
        received = dict(zip(self.boundaries.carried(span.start), call.received[1:], strict=False))
        carrier = Carrier(self.skeleton.route.carried, not span.start, received)
        run_layer = functools.partial(self.layer_runner.run, call, carrier)
        slots = self._slots.for_call(span, call.received[0] if call.received else None, carrier, run_layer)
        ids = call.tokens if call.decode_batch else self._tensor(call.tokens)
        inputs = model_inputs(ids[None], None if call.positions is None else call.positions[None])
        # Every stage runs the modules before the layers, but only the first has their weights.
        muted = frozenset(self._entry_only if span.start else ())
        watch = call.work.watch and replace(call.work.watch, padded=len(call.tokens), muted=muted)
        if not call.decode_batch:
            seed_by(self.device, *call.work.key)
        of_images, features = self._image_inputs(span, call, ids)

        def forward() -> Tensor:
            with (
                self.showing(slots),
                attention.documents(call.lengths, call.decode_batch, call.shared, call.context),
                self.images.attending(call.segments) if self.images else contextlib.nullcontext(),
                capture.watching(watch),
            ):
                return self._logits(inputs | of_images)

        try:
            if span.stop < len(self.skeleton.layers):
                return [forward()]
            if self.skeleton.pooling:
                return [self._outputs.of_documents(forward, call)]
            return [self._outputs.of_labels(forward, self.without_layers, call, self.gives_losses)]
        except Reached as reached:
            sent = {number: carrier.values[number] for number in self.boundaries.carried(span.stop)}
            self.boundaries.carried_forms |= {
                number: TokenForm(it.shape[1:], it.dtype) for number, it in sent.items()
            }
            return [reached.hidden.movedim(self.skeleton.token_axis, 0), *sent.values(), *features]

    def _image_inputs(self, span: range, call: Call, ids: Tensor) -> tuple[dict[str, Any], list[Tensor]]:
        """Further arguments for the model's forward, and the features that the next stage needs."""
        if not (images := self.images):
            return {}, []
        assert call.positions is not None
        positions, rows = call.positions, None
        if (batch := call.decode_batch) and images.has_axes:
            positions = positions + batch.cache.position_offsets[batch.slots]
        inputs = {"position_ids": images.positions(positions, call.segments)}
        if self.boundaries.image_streams(span.start):
            rows = F.pad(call.received[-1], (0, 0, 1, 0))
        elif call.segments and not span.start:
            rows = images.features(ids, call.segments)
        if rows is not None and call.segments:
            inputs |= images.arguments(ids, rows)
        if not self.boundaries.image_streams(span.stop):
            return inputs, []
        return inputs, [(images.blank(len(ids)) if rows is None else rows)[:, 1:]]

    def _logits(self, inputs: dict[str, Any]) -> Tensor:
        # `squeeze` is free in the backward pass, where indexing would copy the logits' gradient.
        return self.model(**inputs).logits.squeeze(0)

    def _tensor(self, integers: np.ndarray) -> Tensor:
        return integers_on(self.device, integers)

    def _drop_other_ends(self) -> None:
        """Keeps the parameters before the layers only on the first stage, and those after on the last."""
        uses = self.skeleton.end_uses()
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        ends = {(parameter, at_entry) for _, _, parameter, at_entry in uses}
        kept = {parameter for parameter, at_entry in ends if (self.is_first if at_entry else self.is_last)}
        for module, leaf, parameter, _ in uses:
            if parameter not in kept:
                drop_tensor(module, leaf, self.device)
        if not (self.is_first and self.is_last):
            end_count = Counter(parameter for parameter, _ in ends)
            self.tied = {names[parameter] for parameter in kept if end_count[parameter] == 2}
            self.tied |= {name for name in self.stored_buffers() if not self.skeleton.is_in_layer(name)}
