"""The reward of the GRPO job. It differs within every group, so that no completion is passed over."""


def variety(completion_ids, **_):
    return [len(set(ids)) / len(ids) for ids in completion_ids]
