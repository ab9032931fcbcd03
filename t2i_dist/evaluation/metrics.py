"""Scores from features, in float64. None depends on the order of its input's rows."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from t2i_dist.runtime.world import World

SPLITS = 10
NEIGHBOURS = 3
KID_SUBSETS, KID_SUBSET_SIZE = 100, 1000
KID_WHOLE_KERNEL = 6000  # up to this many images, one kernel matrix serves all subsets
DISTANCES_AT_ONCE = 2**24
ROWS_AT_ONCE = 1024


def _tiles(features: Tensor) -> Iterator[Tensor]:
    """In float64, and never all at once: that would treble the memory."""
    return (tile.double() for tile in features.split(ROWS_AT_ONCE))


@dataclass(frozen=True)
class Moments:
    """Sums that ranks can add up."""

    count: Tensor
    total: Tensor  # [D]
    products: Tensor  # [D, D]

    @classmethod
    def of(cls, features: Tensor) -> "Moments":
        width = features.shape[1]
        total, products = torch.zeros(width).double(), torch.zeros(width, width).double()
        for rows in _tiles(features):
            total += rows.sum(0)
            products.addmm_(rows.T, rows)
        return cls(torch.tensor(float(len(features))).double(), total, products)

    @property
    def mean(self) -> Tensor:
        return self.total / self.count

    @property
    def covariance(self) -> Tensor:
        return (self.products - self.count * self.mean.outer(self.mean)) / (self.count - 1)


def frechet_distance(a: Moments, b: Moments) -> float:
    """With Σa = RRᵀ, the roots of ΣaΣb's eigenvalues are those of the symmetric RᵀΣbR.

    That stays real and finite when there are fewer images than features.
    """
    first, second = a.covariance, b.covariance
    values, vectors = torch.linalg.eigh(first)
    kept = values > values[-1] * 1e-13
    root = vectors[:, kept] * values[kept].sqrt()
    cross = torch.linalg.eigvalsh(root.T @ second @ root).clamp(min=0).sqrt().sum()
    distance = (a.mean - b.mean).square().sum() + first.trace() + second.trace() - 2 * cross
    return max(0.0, float(distance))


def inception_score(logits: Tensor) -> tuple[float, float]:
    """Mean and standard deviation over consecutive splits: pass the rows shuffled."""
    scores = []
    for split in logits.tensor_split(min(SPLITS, len(logits))):
        log_p = split.double().log_softmax(1)
        log_marginal = log_p.logsumexp(0) - torch.tensor(len(split)).double().log()
        scores.append((log_p.exp() * (log_p - log_marginal)).sum(1).mean().exp())
    return float(torch.stack(scores).mean()), float(torch.stack(scores).std(correction=0))


def kernel_distance(a: Tensor, b: Tensor, world: World) -> tuple[float, float]:
    """KID: the unbiased MMD² under a cubic kernel, as mean and deviation over fixed subsets.

    Each rank computes a share of the kernel, on its device.
    """
    a, b = a.to(world.device), b.to(world.device)

    def kernel(x: Tensor, y: Tensor) -> Tensor:
        return (x.double() @ y.double().T).div_(x.shape[1]).add_(1).pow_(3)

    size = min(KID_SUBSET_SIZE, len(a), len(b))
    generator = torch.Generator().manual_seed(0)
    picks = [
        torch.stack(
            [torch.randperm(len(x), generator=generator)[:size] for _ in range(KID_SUBSETS)]
        ).to(world.device)
        for x in (a, b)
    ]

    def sums(x: Tensor, rows: Tensor, y: Tensor, columns: Tensor) -> Tensor:
        """The kernel's sum over each pair of subsets."""
        if max(len(x), len(y)) > KID_WHOLE_KERNEL:
            own = x.new_zeros(KID_SUBSETS, dtype=torch.float64)
            for subset in world.share(KID_SUBSETS):
                own[subset] = kernel(x[rows[subset]], y[columns[subset]]).sum()
            return world.add(own)
        share = slice(world.share(len(x)).start, world.share(len(x)).stop)
        chosen = x.new_zeros(KID_SUBSETS, len(x), dtype=torch.float64).scatter_(1, rows, 1)
        return world.add((chosen[:, share] @ kernel(x[share], y)).gather(1, columns).sum(1))

    def within(x: Tensor, rows: Tensor) -> Tensor:
        squares = torch.cat([tile.square().sum(1) for tile in _tiles(x)])
        diagonal = (squares / x.shape[1] + 1) ** 3
        return (sums(x, rows, x, rows) - diagonal[rows].sum(1)) / (size * (size - 1))

    mmd = within(a, picks[0]) + within(b, picks[1]) - 2 * sums(a, picks[0], b, picks[1]) / size**2
    differ = size < max(len(a), len(b))  # or each subset is the whole, and only rounding varies
    return float(mmd.mean()), float(mmd.std(correction=0)) * differ


def _distances(queries: Tensor, points: Tensor) -> Tensor:
    """Squared, [queries, points]."""
    distances = torch.addmm(points.square().sum(1), queries, points.T, alpha=-2)
    return distances.add_(queries.square().sum(1, True))


def coverage(manifold: Tensor, queries: Tensor, world: World) -> float:
    """The share of queries that are within some point's distance to its third neighbour.

    Kynkäänniemi et al.'s precision is `coverage(real, made)`, and recall the reverse. The work
    grows with the square of the count, so each rank takes some of the points, on its device.
    """
    manifold, queries = manifold.to(world.device), queries.to(world.device)
    share = world.share(len(manifold))
    nearest = min(NEIGHBOURS + 1, len(manifold))  # each point is its own nearest
    longest = max(float(tile.square().sum(1).max()) for tile in _tiles(manifold))
    slack = 1e-12 * longest  # equal points must tie
    inside = torch.zeros(len(queries), dtype=torch.bool, device=world.device)
    for points in _tiles(manifold[share.start : share.stop]):
        closest = [
            _distances(points, others).topk(min(nearest, len(others)), largest=False).values
            for others in _tiles(manifold)
        ]
        radii = torch.cat(closest, 1).kthvalue(nearest).values + slack
        inside |= torch.cat([(_distances(q, points) <= radii).any(1) for q in _tiles(queries)])
    return float(world.add(inside.cpu().int()).bool().double().mean())


def nearest(queries: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """Each uint8 image's nearest two among `points`: distances (pixels in [0, 1]), and rows."""
    a, b = (images.flatten(1) / 255 for images in (queries, points))
    blocks = a.split(max(1, DISTANCES_AT_ONCE // len(b)))
    rows = torch.cat([_distances(x, b).topk(min(2, len(b)), largest=False).indices for x in blocks])
    # Found by a matrix product, but measured exactly.
    distances, order = torch.stack([(a - b[row]).norm(dim=1) for row in rows.T], 1).sort()
    return distances, rows.gather(1, order)
