"""Fused AdamW, and Muon for the weights that ask for it, on the pieces that a rank holds.

The state is kept by parameter name, so it is the same at every ZeRO stage. Clipping, and skipping a
step that is not finite, both happen on the device, and the host never waits for the answer.
The rate is a tensor too, so a CUDA graph can replay the whole update.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from t2i_dist.config import Optim
from t2i_dist.models.muon import muon_weights, orthogonalise
from t2i_dist.runtime.world import World
from t2i_dist.training.zero_layout import Piece

EPSILON = 1e-8


class Optimizer(torch.optim.AdamW):
    rate: Tensor  # multiplies both learning rates; set before each step

    def __init__(self, network: nn.Module, settings: Optim, muon_dtype: torch.dtype) -> None:
        super().__init__(list(network.parameters()), lr=settings.lr, fused=True)
        self.settings, self.muon_dtype = settings, muon_dtype
        chosen = muon_weights(network) if settings.muon_lr else ()
        self.matrices = {name: p.shape for name, p in network.named_parameters() if name in chosen}

    def attach(self, pieces: list[Piece], sharded_over: World | None, device: torch.device) -> None:
        """Call once DeepSpeed has laid the weights out. A collective."""
        self.pieces = {piece.name: piece for piece in pieces}
        self.world = sharded_over
        self.weights = {piece.name: piece.of(piece.flat) for piece in pieces}
        self.momentum = {name: torch.zeros_like(weight) for name, weight in self.weights.items()}
        self.variance = {
            name: torch.zeros_like(weight)
            for name, weight in self.weights.items()
            if name not in self.matrices
        }
        self._find_split_matrices()
        self.updates = torch.zeros((), device=device)  # skipped steps do not count
        self.norm = self.not_a_number = torch.full((), torch.nan, device=device)

    def _find_split_matrices(self) -> None:
        """Only a matrix that lies on several ranks has to be exchanged. Those are put first."""
        sizes = {name: shape.numel() for name, shape in self.matrices.items()}
        own = [n for n, weight in self.weights.items() if weight.numel() < sizes.get(n, 0)]
        split = set().union(*self.world.gather(own)) if self.world else set()
        self.matrices = dict(sorted(self.matrices.items(), key=lambda item: item[0] not in split))
        self.exchanged = sum(sizes[name] for name in split)

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        gradients = {name: piece.of(piece.flat.grad) for name, piece in self.pieces.items()}  # type: ignore[arg-type]
        # A rank may hold no piece at all.
        squares = nn.utils.get_total_norm(list(gradients.values()) or self.updates * 0).square()
        self.norm = (self.world.add(squares) if self.world else squares).sqrt()
        finite = self.norm.isfinite().float()
        clip = self.settings.clip or torch.inf
        divisor = (self.norm / clip).nan_to_num(1, 1).clamp(min=1)
        if self.matrices:
            self._muon({n: g for n, g in gradients.items() if n in self.matrices}, finite, divisor)
        if names := list(self.variance):
            adamw(
                [self.weights[name] for name in names],
                [gradients[name] for name in names],
                [self.momentum[name] for name in names],
                [self.variance[name] for name in names],
                [],
                list(self.updates.repeat(len(names)).unbind()),  # it adds 1 to each
                fused=True,
                lr=self.settings.lr * self.rate,
                beta1=self.settings.betas[0],
                beta2=self.settings.betas[1],
                weight_decay=self.settings.weight_decay,
                eps=EPSILON,
                amsgrad=False,
                maximize=False,
                grad_scale=divisor if self.settings.clip else None,
                found_inf=1 - finite,
            )
        self.updates += finite

    def _muon(self, gradients: dict[str, Tensor], finite: Tensor, divisor: Tensor) -> None:
        """Nesterov momentum on the pieces; then whole matrices, which the ranks put together."""
        beta = self.settings.betas[0]
        sizes = [shape.numel() for shape in self.matrices.values()]
        flat = finite.new_zeros(sum(sizes))
        whole = dict(zip(self.matrices, flat.split(sizes), strict=True))
        own = {name: self.pieces[name].within(whole[name]) for name in gradients}
        if directions := list(own.values()):
            momenta = [self.momentum[name] for name in own]
            torch._foreach_copy_(directions, list(gradients.values()))
            flat.nan_to_num_(0, 0, 0).mul_(finite / divisor)
            torch._foreach_mul_(momenta, 1 - (1 - beta) * finite)
            torch._foreach_add_(momenta, directions, alpha=1 - beta)
            torch._foreach_lerp_(directions, momenta, beta)
        if self.world and self.exchanged:
            self.world.add(flat[: self.exchanged])
        by_shape = defaultdict(list)
        for name in own:
            by_shape[self.matrices[name]].append(name)
        for shape, names in by_shape.items():
            stacked = torch.stack([whole[name] for name in names]).view(len(names), shape[0], -1)
            torch._foreach_copy_(
                [whole[n] for n in names],
                orthogonalise(stacked, self.muon_dtype).flatten(1).unbind(),
            )
        if directions:
            weights = [self.weights[name] for name in own]
            if decay := self.settings.lr * self.settings.weight_decay:
                torch._foreach_mul_(weights, 1 - decay * self.rate * finite)
            flat.mul_(self.rate * finite)
            torch._foreach_add_(weights, directions, alpha=-self.settings.muon_lr)
