import numpy as np
import open_clip
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from t2i_dist import UserError
from t2i_dist.data.prepared import Prepared
from t2i_dist.evaluation.networks import ClipImages
from t2i_dist.runtime import hardware, weights
from t2i_dist.text.clip import TOKEN_BLOCK, Clip
from t2i_dist.text.prompts import Prompts
from t2i_dist.text.tree import Tree

CPU = torch.device("cpu")
HAS_BF16 = hardware.uses_bf16("auto", CPU)


@pytest.fixture(scope="module")
def reference():
    model, _, transform = open_clip.create_model_and_transforms("ViT-B-32-quickgelu", "openai")
    return model.eval().requires_grad_(False), transform


def assert_open_clips(reference, captions, found, exact=True):
    model, _ = reference
    tokens = open_clip.tokenize(captions)
    middle = model.forward_intermediates(
        text=tokens, text_indices=[TOKEN_BLOCK - 1], normalize_intermediates=True
    )["text_intermediates"][0]
    for ids, pooled, per_token, features in zip(
        tokens, model.encode_text(tokens), middle, found, strict=True
    ):
        expected = torch.cat([pooled[None], per_token[: ids.nonzero().max() + 1]])
        assert F.cosine_similarity(torch.tensor(features).float(), expected).min() > 0.999
        if exact:
            np.testing.assert_allclose(features, expected, rtol=1e-3, atol=1e-3)  # 16 bits


def test_cached_features_equal_open_clips(reference, tiny_data):
    data, numbers = Prepared(tiny_data), np.array([0, 1, 2, 50, 333, 600])
    assert_open_clips(reference, data.strings(numbers), data.features(numbers), exact=not HAS_BF16)


def test_bf16_keeps_each_rows_cosine(reference):
    encoder, captions = Clip(CPU), ["7", "wow!!! a café, 七", "woman farmer: dark skin tone"]
    with hardware.autocast(CPU, bf16=True):
        found = encoder.encode([encoder.tokenize(caption)[0] for caption in captions])
    assert_open_clips(reference, captions, found, exact=False)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_any_caption_equals_open_clips(reference, device):
    encoder = Clip(torch.device(device))
    captions = ["7", "wow!!! a café, 七", "word " * 75, "word " * 76]
    tokens, cut = zip(*map(encoder.tokenize, captions), strict=True)
    found = encoder.encode(tokens)
    assert cut == (False, False, False, True)
    assert found[0][0, :4] == pytest.approx([0.0446, 0.2016, -0.0567, 0.2962], abs=3e-4)
    assert_open_clips(reference, captions, found)


def test_captions_that_begin_alike_equal_open_clips_in_any_batches(reference):
    captions = ["a red 7", "a red", "", "a red 7", "red 7", "a blue 7", "a <end_of_text> red"]
    encoder = Clip(CPU)
    tokens = [encoder.tokenize(caption)[0] for caption in captions]
    together = encoder.encode(tokens)
    assert_open_clips(reference, captions, together)
    encoder.tokens_a_batch = 10
    for apart, features in zip(encoder.encode(tokens), together, strict=True):
        np.testing.assert_allclose(apart, features, rtol=1e-3, atol=1e-3)
    assert encoder.encode([]) == []


def test_a_shared_beginning_is_one_branch():
    tree = Tree.of([[1, 2, 3], [1, 2], [1, 3, 3]], CPU)
    assert tree.paths.tolist() == [[0, 1, 2], [0, 1, 1], [0, 3, 4]]
    assert (tree.tokens.tolist(), tree.depths.tolist()) == ([1, 2, 3, 3, 3], [0, 1, 2, 1, 2])


def test_image_vectors_equal_open_clips(reference, digits):
    model, transform = reference
    images = digits[0][:2]
    expected = model.encode_image(torch.stack([transform(Image.fromarray(i)) for i in images]))
    found = ClipImages(CPU)(torch.tensor(images)[..., None])
    assert F.cosine_similarity(found, expected).min() > 0.998  # Pillow rounds between its passes


def test_only_a_new_prompt_loads_clip_and_a_cut_one_is_said_each_time():
    prompts = ["a prompt for the cache", "long " * 100]
    first, second = Prompts(Clip.spec, CPU, {}), Prompts(Clip.spec, CPU, {})
    with pytest.warns(UserWarning, match="was cut"):
        encoded = first.features(prompts)
    with pytest.warns(UserWarning, match="was cut"):
        np.testing.assert_equal(second.features(prompts), encoded)
    assert ("encoder" in vars(first), "encoder" in vars(second)) == (True, False)


def test_a_missing_weight_names_the_command(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="t2i-dist fetch"):
        weights.Weights(weights.CLIP.repository, "absent.safetensors").path()
