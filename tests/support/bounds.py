"""Memory bounds that bind on a tiny model."""

from stagerun.planner import memory
from stagerun.planner.cluster import GB, Device


def memory_gb(*kilobytes, on_gpu=False):
    """The key's value that leaves each rank so much for tensors."""
    device = Device("", on_gpu)
    return ",".join(f"{memory.peak(memory.Memory(1024 * it, 0), device) / GB:.9f}" for it in kilobytes)
