"""The backbones, by the name that `model.backbone` takes."""

from t2i_dist.models.backbone import Backbone
from t2i_dist.models.transformer import Transformer
from t2i_dist.models.unet import UNet

BACKBONES: dict[str, type[Backbone]] = {
    "unet": UNet,
    "transformer": Transformer,
}
