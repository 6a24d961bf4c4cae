"""Language models whose values pass the largest float16."""

import copy

import pytest
import torch

import devfw
from tests.language.tiny import greedy, logits_after, some_tokens, tiny_model

PROMPT, LOUD = [9, 33, 17, 120], 77


def rescaled(larger, smaller):
    """The same function in bfloat16, with larger values between two of its layers."""
    module = tiny_model(num_hidden_layers=1).requires_grad_(False)
    module.model.layers[0].get_submodule(larger).weight *= 2**17
    module.model.layers[0].get_submodule(smaller).weight /= 2**17
    return module.bfloat16()


def overflowing_on_one_token():
    module = tiny_model(num_hidden_layers=1, tie_word_embeddings=False).requires_grad_(False)
    module.model.embed_tokens.weight[:, 0] = 0
    module.model.embed_tokens.weight[LOUD, 0] = 50
    module.model.layers[0].self_attn.v_proj.weight[:, 0] = 20000
    return module.bfloat16()


def wide_greedy(module, prompt, count):
    return greedy(copy.deepcopy(module).float(), prompt, count)


@pytest.mark.parametrize(
    "layers",
    [("self_attn.v_proj", "self_attn.o_proj"), pytest.param(("mlp.up_proj", "mlp.down_proj"), marks=pytest.mark.slow)],
    ids=["in the cache", "in the mlp"],
)
def test_the_defaults_give_the_right_tokens(layers, device):
    module = rescaled(*layers)
    with devfw.LanguageModel(module, device=device, context=40, strict=True) as model:
        assert list(model.tokens(PROMPT, max_new_tokens=4, stop=())) == wide_greedy(module, PROMPT, 4)


@pytest.mark.parametrize("weights", [None, pytest.param("int8", marks=pytest.mark.slow)])
def test_a_stream_goes_on_after_another_has_overflowed(weights, caplog):
    module = overflowing_on_one_token()
    wide = devfw.LanguageModel(module, device="reference", context=40, weights=weights, precision="fp32")
    model = devfw.LanguageModel(module, device="reference", context=40, weights=weights)
    sampling = {"max_new_tokens": 4, "temperature": 0.3, "seed": 1, "stop": ()}
    stream = model.tokens(PROMPT, **sampling)
    first = next(stream)
    assert "fp16" not in caplog.text
    assert list(model.tokens([LOUD] * 9, **sampling)) == list(wide.tokens([LOUD] * 9, **sampling))
    assert "fp16" in caplog.text
    assert [first, *stream] == list(wide.tokens(PROMPT, **sampling))


def test_where_fp16_was_asked_for_it_is_an_error_and_spoils_no_later_prompt(device):
    module = overflowing_on_one_token()
    with devfw.LanguageModel(module, device=device, context=40, precision="fp16") as model:
        for settings in ({}, {"temperature": 1}):
            with pytest.raises(devfw.Error, match="overflowed in fp16"):
                next(model.tokens([LOUD] * 20, **settings))
        assert list(model.tokens(PROMPT, max_new_tokens=4, stop=())) == wide_greedy(module, PROMPT, 4)


def test_autocast_leaves_no_mark_on_a_trace(tmp_path):
    module, prompt = tiny_model(num_hidden_layers=1, intermediate_size=40), some_tokens(9)
    module.save_pretrained(tmp_path)
    with torch.autocast("cpu", torch.bfloat16):
        inside = devfw.LanguageModel(tmp_path, device="reference", context=16)
    wanted = module(torch.tensor([prompt])).logits[0, -1].detach()
    for model in (inside, devfw.LanguageModel(tmp_path, device="reference", context=16)):
        torch.testing.assert_close(torch.tensor(logits_after(model, prompt)), wanted, atol=1e-4, rtol=1e-4)
