"""torch.profiler on a cycle of waiting, warm-up and active steps, with a picture of the last active one."""

import contextlib
from collections.abc import Callable, Iterator

from torch import profiler

from stagerun.parallel.mesh import Mesh
from stagerun.parallel.pipeline.timeline import Timeline
from stagerun.spec.job import Job
from stagerun.store.folder import RunFolder
from stagerun.store.profiles import Lanes, write_lanes, write_trace
from stagerun.telemetry.console import Console

_ACTIVE = (profiler.ProfilerAction.RECORD, profiler.ProfilerAction.RECORD_AND_SAVE)


@contextlib.contextmanager
def profiling(job: Job, mesh: Mesh, timeline: Timeline, console: Console) -> Iterator[Callable[[int], None]]:
    """Gives what every rank calls after each step, with its number."""
    keys, folder, last = job.profile, RunFolder(job.out).profile, 0
    if not keys.active:
        yield lambda _: None
        return

    def after_step(step: int) -> None:
        nonlocal last
        if running.current_action in _ACTIVE:
            last, lanes = step, mesh.gather(timeline.last_spans)
            if mesh.leads and any(lanes):
                zero = min(span[1] for lane in lanes for span in lane)
                ranks = [[(kind, start - zero, end - zero) for kind, start, end in lane] for lane in lanes]
                write_lanes(folder, Lanes(step=step, ranks=ranks))
        running.step()

    def save(done: profiler.profile) -> None:
        nonlocal last
        # A run may end just as a cycle turns active.
        if last:
            write_trace(folder, last, mesh.rank, done.export_chrome_trace)
        last = 0

    activities = [profiler.ProfilerActivity.CPU]
    if mesh.device.type == "cuda":
        activities.append(profiler.ProfilerActivity.CUDA)
    cycle = profiler.schedule(wait=keys.wait, warmup=keys.warmup, active=keys.active, repeat=keys.repeat)
    with profiler.profile(activities=activities, schedule=cycle, on_trace_ready=save) as running:
        yield after_step
    if running.step_num <= keys.wait + keys.warmup:
        console.say(
            "Warning: nothing was profiled, since the job ended within the steps or rounds of profile.wait "
            f"({keys.wait}) and profile.warmup ({keys.warmup}). Lower those."
        )
