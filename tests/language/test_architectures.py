"""Each step's logits are those that transformers gives for the whole text."""

import numpy as np
import pytest
import torch

import devfw
from devfw.language.decoder import Decoder
from devfw.language.export import export_steps
from tests.language.tiny import ARCHITECTURES, greedy, some_tokens, tiny_model

QUICK = ("llama", "gpt2", "mistral", "gemma2")
# Releases of transformers move such models to the attention interface one by one.
MAY_LACK_CACHE = ("gptj", "gpt_neo", "bloom", "falcon", "lfm2")


def assert_steps_match(module, device, lengths, tolerance=2e-4, precision="fp32"):
    tokens = some_tokens(lengths[-1])
    program = export_steps(module, lengths[-1] + 1, half_cache=precision == "fp16")
    with torch.no_grad():
        wanted = module.float()(torch.tensor([tokens]), use_cache=False).logits[0].numpy()
    with devfw.compile(program, device=device, precision=precision, strict=True) as model:
        decoder, text = Decoder(model, lengths[-1] + 1, cached=bool(program.state)), []
        for length in lengths:
            text += tokens[len(text) : length]
            error = np.abs(decoder.step("logits", text) - wanted[length - 1]).max()
            assert error <= tolerance * np.abs(wanted).max(), f"after {length} tokens"
    return program


@pytest.mark.parametrize(
    "architecture", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in ARCHITECTURES]
)
def test_prompt_and_decode_steps(architecture):
    program = assert_steps_match(tiny_model(architecture), "reference", [9, 10, 11, 20])
    assert program.state or architecture in MAY_LACK_CACHE


@pytest.mark.parametrize("architecture", ["llama", pytest.param("mistral", marks=pytest.mark.slow)])
def test_every_device(architecture, device):
    assert_steps_match(tiny_model(architecture), device, [9, 10, 11])


def test_a_prompt_of_several_chunks_that_ends_at_the_last_learned_position():
    assert_steps_match(tiny_model("gpt2", num_hidden_layers=1), "reference", [298, 299])


@pytest.mark.slow
def test_bfloat16_weights_and_a_cache_of_halves(device):
    program = assert_steps_match(tiny_model().bfloat16(), device, [9, 10, 11], tolerance=1e-2, precision="fp16")
    assert {array.itemsize for array in (*program.weights.values(), *program.state.values())} == {2}


@pytest.mark.slow
def test_frequencies_that_depend_on_the_length_bound_the_context():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
    module, prompt = tiny_model("phi3", rope_parameters=rope, original_max_position_embeddings=20), some_tokens(16)
    model = devfw.LanguageModel(module, device="reference")
    assert model.context == 20
    assert list(model.tokens(prompt, max_new_tokens=4, stop=())) == greedy(module, prompt, 4)


def test_a_model_without_a_cache_says_so():
    module, prompt = tiny_model("bloom", num_hidden_layers=1), some_tokens(30)
    with pytest.warns(devfw.FallbackWarning, match="no cache for BloomForCausalLM"):
        model = devfw.LanguageModel(module, device="reference")
    assert list(model.tokens(prompt, max_new_tokens=4, stop=())) == greedy(module, prompt, 4)


@pytest.mark.slow
def test_attention_with_a_bias_of_its_own_goes_without_a_cache():
    def add_bias(_, args, kwargs):
        mask = kwargs["attention_mask"]
        return args, kwargs | {"attention_mask": mask + torch.arange(mask.shape[-1]) / 4}

    module = tiny_model(num_hidden_layers=1)
    module.model.layers[0].self_attn.register_forward_pre_hook(add_bias, with_kwargs=True)
    assert not assert_steps_match(module, "reference", [9, 10]).state


def test_the_module_is_left_as_it_was():
    module = tiny_model(num_hidden_layers=1).half().train()
    export_steps(module, 16, half_cache=True)
    assert (module.training, module.config._attn_implementation, module.dtype) == (True, "eager", torch.float16)
