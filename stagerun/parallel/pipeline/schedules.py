"""What sets the schedules apart: where their stages live, what they need, and what they cost."""

from dataclasses import dataclass

# Packs for each rank in a round of inference. Filling and draining then take under 1/8 of the round.
ROUND_DEPTH = 8


@dataclass(frozen=True)
class Schedule:
    name: str
    torch_name: str | None
    """The name of torch's class. None for eager_1f1b, which is ours."""
    bubble: float
    """Idle time for each further rank, in units of what one rank spends on one pack."""
    stages_per_rank: int = 1
    v_shaped: bool = False
    """The stages go down the ranks and back up, rather than down twice."""
    splits_backward: bool = False
    """It fills idle time with the gradients of weights, which nothing waits for."""

    def stages_of(self, rank: int, ranks: int) -> list[int]:
        return [rank, 2 * ranks - 1 - rank if self.v_shaped else ranks + rank][: self.stages_per_rank]

    def microbatches(self, packs: int, ranks: int) -> int:
        """The fewest microbatches, from `packs` up, that it can run."""
        least = {"zero_bubble_v": 2 * ranks - 1, "dualpipe_v": 2 * ranks}.get(self.name, ranks)
        count = max(packs, least)
        while self.name in ("interleaved_1f1b", "zero_bubble") and count % (count // ranks):
            count += 1
        return count

    def in_flight(self, rank: int, ranks: int, microbatches: int) -> int:
        """The most microbatches of one stage's size whose activations a rank holds."""
        every = microbatches * self.stages_per_rank
        known = {
            "gpipe": every,
            "looped_bfs": every,
            "1f1b": ranks - rank,
            "eager_1f1b": 2 * (ranks - rank) - 1,
            "interleaved_1f1b": 3 * ranks - 2 * rank - 1,
        }
        return min(every, known.get(self.name, 2 * ranks + 1))


SCHEDULES = {
    schedule.name: schedule
    for schedule in (
        Schedule("1f1b", "Schedule1F1B", 1),
        Schedule("eager_1f1b", None, 1),
        Schedule("gpipe", "ScheduleGPipe", 1),
        Schedule("interleaved_1f1b", "ScheduleInterleaved1F1B", 1 / 2, 2),
        Schedule("looped_bfs", "ScheduleLoopedBFS", 1 / 2, 2),
        Schedule("zero_bubble", "ScheduleInterleavedZeroBubble", 1 / 3, 2, splits_backward=True),
        Schedule("zero_bubble_v", "ScheduleZBVZeroBubble", 1 / 6, 2, v_shaped=True, splits_backward=True),
        Schedule("dualpipe_v", "ScheduleDualPipeV", 1 / 3, 2, v_shaped=True, splits_backward=True),
    )
}
