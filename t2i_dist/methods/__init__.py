"""One file for each way of learning: its networks, its losses and its sampler."""

from t2i_dist.methods.base import Method
from t2i_dist.methods.flow import Flow
from t2i_dist.methods.gan import Gan
from t2i_dist.methods.score import Score

METHODS: dict[str, type[Method]] = {
    "flow": Flow,
    "gan": Gan,
    "score": Score,
}
