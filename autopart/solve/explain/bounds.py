"""A step time that no plan can beat."""

import numpy as np

from autopart.ir.cluster import Cluster
from autopart.solve.cost.cost_model import CostModel


def lower_bound(model: CostModel, cluster: Cluster, microbatches: int, replicas: int) -> float:
    """Return the largest of three bounds. Each ignores transfers, memory and recomputation."""
    chain = model.chain
    kinds = list({(device.hardware, device.speed): device for device in cluster.devices}.items())
    seconds = np.stack([model.seconds(device)[chain.indices] for _, device in kinds])
    totals = seconds.sum(axis=2)

    # All the work, shared perfectly. Weighting each device's time by any price keeps this valid.
    price = 1 / np.maximum(totals.sum(axis=1), 1e-12)
    counts = [sum((d.hardware, d.speed) == kind for d in cluster.devices) for kind, _ in kinds]
    work = microbatches * (totals * price[:, None]).min(axis=0).sum() / (price @ counts)

    # The slowest op, which one device of each replica runs for all of that replica's microbatches.
    slowest = microbatches / replicas * totals.min(axis=0).max()

    # One microbatch's way along the longest path, which weight gradients need not lie on.
    forward, returning = seconds[:, :, 0].min(axis=0), seconds[:, :, 1].min(axis=0)
    reached, back = np.zeros(len(chain)), np.zeros(len(chain))
    for at, node in enumerate(chain.nodes):
        made = {value: chain.producer[value] for value in node.inputs if value in chain.producer}
        reached[at] = forward[at] + max((reached[before] for before in made.values()), default=0.0)
        sources = (made[value] for value in made if chain.profile.activations[value].needs_grad)
        back[at] = returning[at] + max((back[before] for before in sources), default=0.0)
    return float(max(work, slowest, (reached + back).max(), 1e-12))
