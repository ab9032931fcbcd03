"""One phase of a method in a DeepSpeed engine."""

import logging
import os
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from t2i_dist.config import Optim
from t2i_dist.data.batch import Batch
from t2i_dist.methods.base import Losses, Phase
from t2i_dist.runtime.world import World
from t2i_dist.training.ema import Ema
from t2i_dist.training.optimizer import Optimizer
from t2i_dist.training.plan import Plan
from t2i_dist.training.zero_layout import held_pieces

type Loss = Callable[[Batch], Losses]

LARGEST_BUCKET = 25_000_000  # elements; DeepSpeed's default allocates 2 GB for any model
LARGEST_KEPT_WHOLE = 10_000  # elements of a parameter that stage 3 does not gather at each use


@cache
def _deepspeed(device_type: str) -> Any:
    os.environ["DS_ACCELERATOR"] = device_type
    logging.getLogger("DeepSpeed").disabled = True  # it warns of what we chose on purpose
    import deepspeed

    # Or it probes for a compiler, and builds a shared-memory operator for most of a minute.
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
    return deepspeed


def _settings(plan: Plan, network: nn.Module) -> dict[str, Any]:
    bucket = min(LARGEST_BUCKET, 2 * sum(p.numel() for p in network.parameters()))
    zero: dict[str, Any] = {"stage": plan.stage}
    zero |= {"reduce_bucket_size": bucket, "allgather_bucket_size": 2 * bucket}
    if plan.stage in (1, 2):
        zero["compute_grad_norm"] = False  # theirs waits for the device, and the optimizer has one
        zero["parameter_alignment"] = True  # compiled kernels assume 16-byte addresses
    if plan.stage == 1:  # one all-reduce of the gradients, with no copying into buckets first
        zero |= {"contiguous_gradients": False, "reduce_scatter": False}
    if plan.stage == 3:
        zero |= {"sub_group_size": 2**62, "stage3_param_persistence_threshold": LARGEST_KEPT_WHOLE}
        leaves = {type(m).__name__ for m in network.modules() if getattr(m, "zero3_leaf", False)}
        zero["leaf_module"] = {"classes": sorted(leaves)}
    return {
        "train_micro_batch_size_per_gpu": len(plan.parts[0]),
        "gradient_accumulation_steps": len(plan.parts),
        "gradient_clipping": 0.0,
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        # `bf16.enabled` would round the weights. With no "safe" module, gradients add up in fp32.
        "torch_autocast": {
            "enabled": plan.bf16,
            "dtype": "bfloat16",
            "lower_precision_safe_modules": [],
        },
        "timers": {"throughput": {"enabled": False}},  # they wait for the device twice a step
    }


class _Objective(nn.Module):
    """The engine's module owns one network, and runs the phase's whole loss.

    Other networks are called bare and frozen. Sending a loss back through another network's
    engine raises at most stages, and at stage 1 silently corrupts that network.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, loss: Loss, batch: Batch) -> Losses:
        return loss(batch)


class Engine:
    """Takes the network over, with the weights that it has now."""

    def __init__(
        self, network: nn.Module, phase: Phase, settings: Optim, plan: Plan, world: World
    ) -> None:
        self.phase, self.plan, self.world = phase, plan, world
        self.parameters = dict(network.train().requires_grad_().named_parameters())
        self.buffers = dict(network.named_buffers())
        self.shapes = {name: parameter.shape for name, parameter in self.parameters.items()}
        if phase.momentum is not None:
            settings = settings.model_copy(update={"betas": (phase.momentum, settings.betas[1])})
        # Muon's iteration only has to be roughly right, and is several times as fast in bf16.
        self.optimizer = Optimizer(
            network, settings, torch.bfloat16 if plan.bf16 else torch.float32
        )
        self.engine, *_ = _deepspeed(world.device.type).initialize(
            model=_Objective(network), optimizer=self.optimizer, config=_settings(plan, network)
        )
        self.engine.enable_backward_allreduce = plan.stage > 0 or world.size > 1
        pieces = held_pieces(self.engine, self.parameters, plan.stage, world.rank)
        self.optimizer.attach(pieces, world if plan.stage else None, world.device)
        # At stage 0 every rank has all parameters, so they split the job of saving them.
        self.owned = pieces if plan.stage else pieces[world.rank :: world.size]
        self.ema = Ema(self.optimizer.weights, self.buffers, world.device)
        self._set_trainable(False)

    def step(self, loss: Loss, batches: Sequence[Batch], rate: Tensor) -> dict[str, Tensor]:
        """Update the network. Returns metrics whose mean over the ranks is the global batch's.

        `loss` is the phase's own, perhaps compiled.
        """
        self._set_trainable(True)
        self.optimizer.rate = rate * self.phase.rate
        self.optimizer.norm = self.optimizer.not_a_number  # stage 3 skips a bad step by itself
        metrics: dict[str, Tensor] = {}
        for batch, weight in zip(batches, self.plan.weights, strict=True):
            terms = self.engine(loss, batch)
            total = torch.stack(list(terms.values())).sum()
            # The factor is the weight, or NaN: then the gradients are too, and all ranks skip.
            self.engine.backward(total * (total.detach() * 0 + weight), scale_wrt_gas=False)
            self.engine.step()
            for name, term in terms.items():
                metrics[f"loss/{name}"] = term.detach() * weight + metrics.get(f"loss/{name}", 0)
        self._set_trainable(False)
        return metrics | {f"gradient_norm/{self.phase.network}": self.optimizer.norm}

    def _set_trainable(self, trainable: bool) -> None:
        for parameter in self.parameters.values():
            parameter.requires_grad = trainable
