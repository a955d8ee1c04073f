"""The rewards of the GRPO jobs. Each differs within every group, so that no completion is passed over."""


def variety(completion_ids, **_):
    return [len(set(ids)) / len(ids) for ids in completion_ids]


def alternate(completion_ids, **_):
    """For episodes, which may all be alike."""
    return [number % 2 for number in range(len(completion_ids))]
