"""One file for each way of learning: its networks and its losses. samplers.py has the solvers."""

from t2i_dist.methods.autoencoding import Autoencoding, Pretrained
from t2i_dist.methods.base import Method
from t2i_dist.methods.distill import Distill
from t2i_dist.methods.flow import Flow
from t2i_dist.methods.gan import Gan
from t2i_dist.methods.guide import Guide
from t2i_dist.methods.latent import Latent
from t2i_dist.methods.score import Score

METHODS: dict[str, type[Method]] = {
    "flow": Flow,
    "gan": Gan,
    "score": Score,
    "autoencoder": Autoencoding,
    "pretrained": Pretrained,
    "latent": Latent,
    "distill": Distill,
    "guide": Guide,
}
