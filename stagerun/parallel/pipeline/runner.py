"""Runs microbatches through the stages, on torch's schedules."""

import contextlib
import gc
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, schedules
from torch.utils._pytree import tree_leaves

from stagerun.models.cut.rank_model import RankModel, Work
from stagerun.models.kernels import weight_gradients
from stagerun.parallel.gradients import Gradients
from stagerun.parallel.mesh import Mesh
from stagerun.parallel.pipeline.eager import Eager1F1B
from stagerun.parallel.pipeline.schedules import ROUND_DEPTH, SCHEDULES, Schedule
from stagerun.parallel.pipeline.timeline import Timeline
from stagerun.parallel.pipeline.traffic import Message, Traffic
from stagerun.parallel.tied import TiedTable

Finish = Callable[[Any, int], Tensor]
"""Runs on the last stage. It gets a microbatch's outputs and number, and returns what to minimise."""

# Each count of microbatches has a schedule with its own buffers, so a batch may shrink to only a few counts.
_SHRINK_FACTOR, _LEAST_SHRUNK_MICROBATCHES = 4, 8


@dataclass
class _Round:
    rank_model: RankModel
    comm_device: torch.device
    microbatches: list[tuple[int | None, Work]] = field(default_factory=list)
    """Each microbatch of this replica with its number. One that only fills the schedule up has none."""
    finish: Finish | None = None
    buffer_rows: list[int] = field(default_factory=list)
    """Each microbatch's buffer size: the budget, or more for a long document in a pack of its own."""

    def run(self, stage: int, index: int, received: Sequence[Tensor]) -> Tensor | tuple[Tensor, ...]:
        rank_model, (number, work) = self.rank_model, self.microbatches[index]
        is_last = stage == rank_model.count - 1
        if number is None and not (rank_model.training or rank_model.runs_in_step):
            return (
                torch.zeros(())
                if is_last
                else tuple(
                    torch.zeros_like(like, device=self.comm_device) for like in rank_model.boundary(stage)
                )
            )
        outputs = rank_model(stage, work, *(tensor.to(rank_model.device) for tensor in received))
        if not is_last:
            sent = outputs if isinstance(outputs, tuple) else (outputs,)
            return tuple(
                self._filled_up(tensor, like, self.buffer_rows[index])
                for tensor, like in zip(sent, rank_model.boundary(stage), strict=True)
            )
        if number is not None and self.finish:
            return self.finish(outputs, number)
        return torch.stack(
            [leaf.flatten()[:0].float().sum() for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor)]
        ).sum()

    def _filled_up(self, tensor: Tensor, like: Tensor, rows: int) -> Tensor:
        room = tensor.new_zeros(rows - len(tensor), *tensor.shape[1:])
        return torch.cat([tensor, room]).to(self.comm_device, like.dtype).contiguous()


class _Adapter(nn.Module):
    """The module that torch's stage calls. Schedules split only tensors, so it gets a pack's index."""

    def __init__(self, round: _Round, stage: int) -> None:
        super().__init__()
        self._round, self._stage = round, stage

    def forward(self, *received: Tensor, index: Tensor) -> Tensor | tuple[Tensor, ...]:
        return self._round.run(self._stage, int(index), received if self._stage else ())


class _TorchStage(PipelineStage):
    """Lets the pipeline time each pass, prepare each backward pass, and change what travels."""

    pipeline: "Pipeline"

    def _get_init_p2p_neighbors_ops(self) -> list[Any]:
        # With a V-shaped schedule, torch 2.11 has a rank send to itself, which gloo cannot do.
        return [op for op in super()._get_init_p2p_neighbors_ops() if op.group_peer != self.group_rank]

    def get_fwd_send_ops(self, index: int) -> list[Any]:
        message = Message(self.stage_index + 1, False, index)
        return self.pipeline.traffic.send(message, super().get_fwd_send_ops(index))

    def get_bwd_send_ops(self, index: int) -> list[Any]:
        message = Message(self.stage_index - 1, True, index)
        return self.pipeline.traffic.send(message, super().get_bwd_send_ops(index))

    def get_fwd_recv_ops(self, index: int) -> list[Any]:
        return [] if self.pipeline.traffic.overlaps else self._receive(False, index)

    def get_bwd_recv_ops(self, index: int) -> list[Any]:
        return [] if self.pipeline.traffic.overlaps else self._receive(True, index)

    def receive_all(self, microbatches: int) -> None:
        for is_gradient, sender in ((False, self.stage_index - 1), (True, self.stage_index + 1)):
            if self.stage_index_to_group_rank.get(sender, self.group_rank) != self.group_rank:
                for index in range(microbatches):
                    self._receive(is_gradient, index)

    def resize_buffers(self, is_gradient: bool, index: int, rows: int) -> None:
        """torch gives all microbatches one size, which would be that of the longest document."""
        for info in (self.grad_recv_info if is_gradient else self.args_recv_info).get(index, ()):
            if (old := getattr(info, "buffer", None)) is not None and len(old) != rows:
                info.buffer = old.new_empty(rows, *old.shape[1:], requires_grad=old.requires_grad)

    def _validate_fwd_outputs(self, *_: Any) -> None:
        """torch 2.11 would refuse a microbatch of another size."""

    def _validate_stage_tensors(self, *_: Any, **__: Any) -> None:
        """Later releases would refuse it too, under TORCH_DISTRIBUTED_DEBUG=DETAIL."""

    def _receive(self, is_gradient: bool, index: int) -> list[Any]:
        self.resize_buffers(is_gradient, index, self.pipeline.buffer_rows(index))
        ops = super().get_bwd_recv_ops(index) if is_gradient else super().get_fwd_recv_ops(index)
        return self.pipeline.traffic.receive(Message(self.stage_index, is_gradient, index), ops)

    def forward_one_chunk(self, *args: Any, **kwargs: Any) -> Any:
        self.pipeline.start_receiving()
        self.pipeline.traffic.wait_for(Message(self.stage_index, False, args[0]))
        with self.pipeline.timeline.working("forward"):
            return super().forward_one_chunk(*args, **kwargs)

    def backward_one_chunk(self, *args: Any, **kwargs: Any) -> Any:
        self.pipeline.traffic.wait_for(Message(self.stage_index, True, args[0]))
        # Schedules call this in inference too, where it does nothing.
        with self.pipeline.backward_pass() if torch.is_grad_enabled() else contextlib.nullcontext():
            return super().backward_one_chunk(*args, **kwargs)

    def backward_weight_one_chunk(self, *args: Any, **kwargs: Any) -> Any:
        with self.pipeline.timeline.working("weight gradients"):
            return super().backward_weight_one_chunk(*args, **kwargs)


class Pipeline:
    def __init__(
        self,
        rank_model: RankModel,
        mesh: Mesh,
        schedule: Schedule,
        defers: bool,
        through_host: bool = False,
        compresses: bool = False,
    ) -> None:
        self._rank_model = rank_model
        self._mesh = mesh
        self._schedule = schedule
        self._round = _Round(rank_model, torch.device("cpu") if through_host else mesh.comm_device)
        self.traffic = Traffic(compresses, overlaps=self._round.comm_device.type == "cpu")
        self.tied_table = TiedTable.of(rank_model, mesh)
        self._not_yet_receiving: list[_TorchStage] = []
        self._gradients: Gradients | None = None
        self.defers = defers and schedule.splits_backward
        """Whether linear layers put their weights' gradients off."""
        self.timeline = Timeline(rank_model.device)
        # On any failure every rank would log its whole schedule, and bury the cause.
        logging.getLogger(schedules.__name__).setLevel(logging.CRITICAL)
        self._training: bool | None = None
        self._built: dict[tuple[bool, int], tuple[Any, list[_TorchStage]]] = {}
        self.keeps_every_schedule = True
        """Each schedule has its own buffers. Set it to False to keep only the latest, if step sizes vary."""
        self.packs_per_round = ROUND_DEPTH * mesh.size // mesh.dims.cp
        """How many microbatches to give `infer` at once."""

    def train(self, works: Sequence[Work | None], finish: Finish, gradients: Gradients) -> None:
        """Adds the gradients of this replica's share of the microbatches. None stands for an empty one."""
        self._gradients = gradients
        self._set_training(True)
        gradients.begin(self._count_microbatches(works, self._schedule))
        # The ranks that divide a pack all compute its whole loss, and their gradients add up.
        shares = self._mesh.dims.cp
        self._run(works, (lambda *args: finish(*args) / shares) if shares > 1 else finish, self._schedule)

    def start_receiving(self) -> None:
        """Posts all receives. It is called in a round's first pass, since torch has no buffers earlier."""
        while self._not_yet_receiving:
            self._not_yet_receiving.pop().receive_all(len(self._round.microbatches))

    def buffer_rows(self, index: int) -> int:
        return self._round.buffer_rows[index]

    @contextlib.contextmanager
    def backward_pass(self) -> Iterator[None]:
        assert self._gradients
        self._gradients.before_backward()
        with (
            self.timeline.working("backward"),
            weight_gradients.deferring() if self.defers else contextlib.nullcontext(),
        ):
            yield

    @torch.no_grad()
    def infer(self, works: Sequence[Work | None], finish: Finish) -> None:
        self._set_training(False)
        own = self._schedule
        self._run(
            works,
            None if self._mesh.repeats_outputs else finish,
            SCHEDULES[
                "zero_bubble_v" if own.v_shaped else "looped_bfs" if own.stages_per_rank > 1 else "gpipe"
            ],
        )

    @torch.no_grad()
    def infer_alone(self, work: Work, number: int, finish: Finish) -> None:
        """For a rank that has the whole model, and is not sharded. No other rank takes part."""
        self._set_training(False)
        self._rank_model.expect([work])
        with self.timeline.working("forward"):
            finish(self._rank_model(0, work), number)

    def lent(self) -> contextlib.AbstractContextManager[None]:
        """Inside it, the stages are in evaluation mode and can be called directly, on any tokens."""
        self._set_training(False)
        return self.tied_table.whole_on_first() if self.tied_table else contextlib.nullcontext()

    def _set_training(self, training: bool) -> None:
        # `train()` visits every module while the GPU idles, so call it only on a change.
        if training != self._training:
            self._training = training
            self._rank_model.train(training)

    def _count_microbatches(self, works: Sequence[Work | None], schedule: Schedule) -> int:
        """An empty pack still costs a pass, so most trailing empty packs are left out."""
        replicas = self._mesh.data_replicas
        filled = max((number + 1 for number, work in enumerate(works) if work), default=0)
        microbatches, needed = -(-len(works) // replicas), -(-filled // replicas)
        while microbatches // _SHRINK_FACTOR >= max(needed, _LEAST_SHRUNK_MICROBATCHES):
            microbatches //= _SHRINK_FACTOR
        return schedule.microbatches(microbatches, self._mesh.pipeline_size)

    def _run(self, works: Sequence[Work | None], finish: Finish | None, schedule: Schedule) -> None:
        rank_model, count = self._rank_model, self._count_microbatches(works, schedule)
        self._round.microbatches = [self._work_at(works, index) for index in range(count)]
        self._round.finish = finish
        rank_model.expect([work for _, work in self._round.microbatches])
        if rank_model.count == 1:
            for index in range(count):
                with self.timeline.working("forward"):
                    loss: Any = self._round.run(0, index, ())
                if rank_model.training:
                    with self.backward_pass():
                        loss.backward()
            return
        # A schedule of several stages that has skipped its backward actions still waits for their receives.
        reusable = rank_model.training or len(rank_model.stages) == 1
        if not self.keeps_every_schedule:
            self._drop_schedules_of_other_sizes(count)
        if not reusable or (rank_model.training, count) not in self._built:
            self._built[rank_model.training, count] = self._build(schedule, count)
        built, stages = self._built[rank_model.training, count]
        own_works = [work for _, work in self._round.microbatches]
        if self.tied_table:
            self.tied_table.send_rows(own_works)
        lengths = [rank_model.rows_used(work) for work in own_works]
        self._round.buffer_rows = [max(rank_model.budget, length) for length in lengths]
        self.traffic.begin(lengths)
        self._not_yet_receiving = list(stages) if self.traffic.overlaps else []
        indices = torch.arange(count)
        first_input = (indices,) if rank_model.is_first else ()
        target = indices if rank_model.training and rank_model.is_last else None
        built.step(*first_input, target=target, return_outputs=False, index=indices)
        self.traffic.end()
        long_packs = [index for index, length in enumerate(lengths) if length > rank_model.budget]
        for stage, is_gradient, index in itertools.product(stages, (False, True), long_packs):
            stage.resize_buffers(is_gradient, index, rank_model.budget)

    def _drop_schedules_of_other_sizes(self, count: int) -> None:
        if any(size != count for _, size in self._built):
            self._built.clear()
            gc.collect()

    def _work_at(self, works: Sequence[Work | None], index: int) -> tuple[int | None, Work]:
        mesh = self._mesh
        start = index * mesh.data_replicas
        number, beside = start + mesh.data_replica, works[start : start + mesh.data_replicas]
        own = works[number] if number < len(works) else None
        peers = [work.documents for work in beside if work and self._rank_model.runs_in_step]
        work = replace(own or Work(self._rank_model.filler), documents=max(peers, default=0))
        return number if own else None, work

    def _build(self, schedule: Schedule, count: int) -> tuple[Any, list[_TorchStage]]:
        stages = [self._torch_stage(stage, schedule) for stage in self._rank_model.stages]
        kind: Any = getattr(schedules, schedule.torch_name) if schedule.torch_name else Eager1F1B
        # `finish` has already divided by the step's weight.
        loss = {"loss_fn": lambda loss, _: loss} if self._rank_model.training else {}
        built = kind(stages if len(stages) > 1 else stages[0], count, scale_grads=False, **loss)
        if len(stages) > 1 and not loss:
            # With no loss these schedules still run backward actions, which fail between local stages.
            for action in (schedules.FULL_BACKWARD, schedules.BACKWARD_INPUT, schedules.BACKWARD_WEIGHT):
                built.register_custom_function(action, lambda *_: None)
        return built, stages

    def _torch_stage(self, stage: int, schedule: Schedule) -> _TorchStage:
        rank_model = self._rank_model

        def boundary(stage: int) -> tuple[Tensor, ...]:
            likes = rank_model.boundary(stage)
            return tuple(
                torch.empty_like(it, requires_grad=rank_model.training and it.is_floating_point())
                for it in likes
            )

        built = _TorchStage(
            _Adapter(self._round, stage),
            stage,
            rank_model.count,
            self._round.comm_device,
            input_args=boundary(stage - 1) if stage else torch.zeros(1, dtype=torch.long),
            output_args=boundary(stage)
            if stage < rank_model.count - 1
            else torch.zeros((), requires_grad=rank_model.training),
            group=self._mesh.pipeline_group,
            dw_builder=weight_gradients.take_deferred if schedule.splits_backward else None,
        )
        built.pipeline = self
        return built
