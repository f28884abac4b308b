"""Names for the kernels' variants, and random plans among all that the planner accepts."""

from mxmm import _C


def variant(plan):
    """The kernel's name, then each way in which the plan makes it run other code."""
    if isinstance(plan, _C.Detour):
        return f"detour {plan.way.name}{' by torch' * plan.by_torch}"
    marks = {}
    if "decode" in plan.kernel.name:
        marks = {"clusters": plan.split > 1, "tall": plan.tall}
    elif plan.kernel == _C.Kernel.hopper:
        deal = plan.deal
        marks = {
            "reordered": plan.reorders_x,
            "pairs": deal.pair > 1,
            "clusters": deal.cluster > 1,
            "halved": deal.cluster > 3 and 160 / (deal.cluster - 1) <= plan.tokens <= 160,
            "summing": deal.sharers > 0 and deal.cluster == 1,
        }
    return " ".join([plan.kernel.name, *(name for name, is_set in marks.items() if is_set)])


def random_plans(rng, found, count, listed_only=False):
    """Plans for the planner's input `found`, each some random steps away from a listed one."""
    listed = {}
    for plan in [_C.choose(*found), *_C.every_plan(*found)]:
        listed.setdefault(variant(plan), []).append(plan)
    weights = [0.3 if name == "general" else 1 for name in listed]
    plans = [rng.choice(group) for group in rng.choices(list(listed.values()), weights, k=count)]
    for at in range(0 if listed_only else count):
        for _ in range(rng.choice([0, 10, 40])):
            other = _neighbour(rng, plans[at])
            if _C.obstacle(*found, other) is None:
                plans[at] = other
    return plans


def _neighbour(rng, plan):
    """Changes any field but the kernel, whatever it means, or the fields that must move as one."""
    fields = plan.integers()
    if plan.kernel == _C.Kernel.hopper and rng.random() < 0.2:
        plan = _C.Plan(fields)
        deal = plan.deal
        if deal.cluster > 1:
            tiles, deal.cluster = deal.workers // deal.cluster, rng.randint(2, 8)
            deal.workers = deal.sharers = tiles * deal.cluster
        else:
            deal.workers = rng.randint(1, rng.choice([4, 12, 132]))
            deal.sharers = rng.randint(1, deal.workers) if deal.sharers else 0
        return plan
    at = rng.randrange(1, len(fields))
    near = [fields[at] + 1, max(fields[at] - 1, 0), fields[at] * 2, fields[at] // 2]
    fields[at] = min(rng.choice([*near, rng.randint(0, 8), rng.randint(0, 8)]), 4096)
    return _C.Plan(fields)
