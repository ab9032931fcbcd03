import subprocess
import sys

import pytest

CHECK = """
import sys, torch
from t2i_dist.text.clip import Clip
encoder = Clip(torch.device("cpu"))
encoder.features([encoder.tokenize("a red barn")[0]])
assert not {"timm", "torchvision", "transformers", "torch._dynamo"} & sys.modules.keys()
assert (sys.get_lazy_imports(), sys.get_lazy_imports_filter()) == ("normal", None)
import open_clip
assert "ViT-B-32" in open_clip.list_models()
"""


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")
def test_a_prompt_needs_only_open_clips_tokenizer_and_leaves_the_rest_usable():
    subprocess.run([sys.executable, "-c", CHECK], check=True)
