"""`start_from`: another model's weights as a run's first ones, and what could not be carried over.

Weights go by name. Those that depend on the classes follow the classes' names, and a backbone's
that depend on the image are resampled. What then has no place is left behind, and is named.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from t2i_dist.errors import UserError
from t2i_dist.methods.base import Method
from t2i_dist.methods.flow import Flow
from t2i_dist.models.backbone import Backbone
from t2i_dist.runs import fine_tuning, model_file
from t2i_dist.runs.model_file import ModelFile, ModelSpec
from t2i_dist.training import resampling

# The axis that has an entry for each class, by the end of a weight's name.
BY_CLASS = {"reader.classify.weight": 0, "reader.classify.bias": 0, "reader.table.weight": 1}
BY_CLASS |= {"text.table.weight": 0}
MEASURED = ("latent_mean", "latent_scale", "network.mean")  # of what the backbone is given
NAMED = 6  # layers or classes in a line


def _listed(names: Collection[str]) -> str:
    shown = list(names)[:NAMED]
    return ", ".join(shown) + f" and {len(names) - NAMED:,} more" * (len(names) > NAMED)


def _layers(names: Collection[str], among: Iterable[str]) -> str:
    """Each weight under the name of the largest module that holds only weights of these."""

    def owners(name: str) -> list[str]:
        parts = name.split(".")
        return [".".join(parts[: count + 1]) for count in range(len(parts))]

    mixed = {owner for name in among if name not in names for owner in owners(name)}
    return _listed(dict.fromkeys(next(o for o in owners(n) if o not in mixed) for n in names))


@dataclass
class WarmStart:
    """For a `method` that was built from `spec`. If they are too unlike, it is refused."""

    run: str
    method: Method
    spec: ModelSpec
    teacher: ModelFile | None
    weights: dict[str, Tensor] = field(default_factory=dict, init=False)  # to load into the method
    resampled: list[str] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self.source = model_file.read(Path(self.run))
        self.before = self.source.metadata.spec
        self.before.shape.text.require(self.spec.shape.text, f"start_from={self.run}", "the set")
        self.trained = tuple(f"{phase.network}." for phase in self.method.phases)
        self.offered = {k: v for k, v in self.source.weights.items() if k.startswith(self.trained)}
        self._check()
        state = self.method.state_dict()
        for name, tensor in self.offered.items():
            if name in state and (fitted := self._fit(name, tensor, state[name])) is not None:
                self.weights[name] = fitted

    def _check(self) -> None:
        """Other data may change a layer's size. A setting that does so is a mistake."""
        before, spec, subject = self.before, self.spec, f"start_from={self.run}"
        if not self.offered:
            raise UserError(
                f"{subject} has none of the networks that this recipe trains. "
                f"It is a run of {self.source.metadata.recipe}, so give that as --config."
            )
        if fine_tuning.related(before.method, spec.method):
            if (own := before.model.get("backbone")) != spec.model.get("backbone"):
                raise UserError(f"{subject} is a {own}, and this is a {spec.model['backbone']}.")
            sizing = {k: v for k, v in before.model.items() if k in fine_tuning.FOLLOW_THE_DATA}
            alike = before.model_copy(update={"model": spec.model | sizing})
        else:
            alike = spec.model_copy(update={"shape": before.shape})
        if alike == before:
            return
        state = (self.method if alike == spec else alike.build()).state_dict()
        if name := model_file.misfit({k: v for k, v in self.offered.items() if k in state}, state):
            settings = [
                f"model.{key}={value}"
                for key, value in before.model.items()
                if alike.model.get(key, value) != value
            ]
            raise UserError(
                f"{subject} does not fit this model, at {name}.\n"
                f"It needs its own model settings: {_listed(settings) or 'see its config.yaml'}."
            )

    @cached_property
    def _same_codec(self) -> bool:
        """Whether both backbones are given pixels, or both the latents of one autoencoder."""
        theirs, ours = self.before.teacher, self.spec.teacher
        if not (theirs and ours and self.teacher):
            return theirs is ours
        if "pretrained" in (theirs.method, ours.method):
            return theirs.model == ours.model
        stored = (name for name in self.source.weights if name.startswith("teacher."))
        own = {f"teacher.{name}": tensor for name, tensor in self.teacher.weights.items()}
        return all(n in own and torch.equal(own[n], self.source.weights[n]) for n in stored)

    @cached_property
    def _layouts(self) -> list[Mapping[str, resampling.Layout]]:
        """The source's and the method's."""
        if not isinstance(self.method, Flow):
            return [{}, {}]
        source = self.before.build()
        assert isinstance(source, Flow)
        return [
            {
                f"{path}.{name}": layout
                for path, module in each.named_modules()
                if isinstance(module, Backbone)
                for name, layout in resampling.layouts(module).items()
            }
            for each in (source, self.method)
        ]

    def _by_class(self, tensor: Tensor, fresh: Tensor, axis: int) -> Tensor:
        """New classes keep their fresh entries. One past the last class stands for none."""
        old, new = tensor.movedim(axis, 0), fresh.movedim(axis, 0).to("cpu", copy=True)
        known = {name: row for row, name in enumerate((*self.before.shape.classes, None))}
        for row, name in enumerate((*self.spec.shape.classes, None)[: len(new)]):
            if name in known:
                new[row] = old[known[name]]
        return new.movedim(0, axis)

    def _fit(self, name: str, tensor: Tensor, fresh: Tensor) -> Tensor | None:
        if self.before.shape.classes != self.spec.shape.classes:
            if axes := [axis for end, axis in BY_CLASS.items() if name.endswith(end)]:
                return self._by_class(tensor, fresh, axes[0])
            if name.endswith("text.names"):  # measured on the new set
                return None
        own = name.partition(".network.")[2]
        touches_image = own.startswith(resampling.IMAGE_LAYERS) or name.endswith(MEASURED)
        if touches_image and isinstance(self.method, Flow) and not self._same_codec:
            return None
        if own and (self.before.shape, self.before.model) != (self.spec.shape, self.spec.model):
            old, new = (layouts.get(name) for layouts in self._layouts)
            if old and new and old != new:
                if len(values := resampling.resample(tensor, old, new)) != fresh.numel():
                    return None
                self.resampled.append(name)
                return values.view(fresh.shape)
        return tensor if (tensor.shape, tensor.dtype) == (fresh.shape, fresh.dtype) else None

    def describe(self) -> str:
        """What was carried over, what was changed on the way, and what was not."""
        sizes = {
            n: p.numel() for n, p in self.method.named_parameters() if n.startswith(self.trained)
        }
        new = dict.fromkeys(name for name in sizes if name not in self.weights)
        share = 1 - sum(sizes[name] for name in new) / sum(sizes.values())
        state = self.method.state_dict()
        unused = dict.fromkeys(name for name in self.offered if name not in state)
        before, now = self.before.shape, self.spec.shape
        added = [repr(name) for name in now.classes if name not in before.classes]
        dropped = [repr(name) for name in before.classes if name not in now.classes]
        lines = [
            (
                True,
                f"Starting from {self.run}, at its step {self.source.metadata.step:,}: it gives "
                f"{min(share, 0.999) if new else 1:.1%} of the {sum(sizes.values()):,} weights.",
            ),
            (
                self.resampled,
                f"  Resampled from {before} to {now}: {_layers(self.resampled, sizes)}.",
            ),
            (new, f"  Not carried over, so starting anew: {_layers(new, sizes)}."),
            (unused, f"  Left behind, with no place here: {_layers(unused, self.offered)}."),
            (added, f"  New classes: {_listed(added)}."),
            (dropped, f"  Classes that are left behind: {_listed(dropped)}."),
        ]
        return "\n".join(line for applies, line in lines if applies)
