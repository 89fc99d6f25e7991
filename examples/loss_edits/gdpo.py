# GDPO (arXiv 2601.05242): each reward function is normalized within the group by itself, so that one with a wide
# spread cannot drown the others. The sum is then normalized over the batch.
def advantages(groups: list[list[Sample]], config: Config) -> NDArray:
    by_group = []
    for group in groups:
        lengths = np.array([sample.drawn_length for sample in group])
        total = np.zeros(len(group))
        for name in group[0].reward_parts:
            part = np.array([sample.reward_parts.get(name, 0.0) for sample in group])
            total += group_advantages(part, lengths, config)
        by_group.append(total)
    result = np.concatenate(by_group)
    return (result - result.mean()) / (result.std(ddof=1) + 1e-6)
