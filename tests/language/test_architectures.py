"""Each step's logits are those that transformers gives for the whole text."""

import warnings

import numpy as np
import pytest
import torch
import transformers

import devfw
from tests.language.tiny import ARCHITECTURES, greedy, logits_after, some_tokens, tiny_model

QUICK = ("llama", "gpt2", "mistral", "gemma2", "lfm2")
# Releases of transformers move such models to the attention interface one by one.
MAY_LACK_CACHE = ("gptj", "gpt_neo", "bloom", "falcon")


def assert_steps_match(module, device, lengths, tolerance=2e-4, precision="fp32"):
    """Gives the program that ran."""
    tokens, settings = some_tokens(lengths[-1]), {"device": device, "precision": precision, "strict": True}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "devfw has no cache")
        model = devfw.LanguageModel(module, context=lengths[-1] + 1, **settings)
    with torch.no_grad():
        wanted = module.float()(torch.tensor([tokens]), use_cache=False).logits[0].numpy()
    with model:
        for length in lengths:
            error = np.abs(logits_after(model, tokens[:length]) - wanted[length - 1]).max()
            assert error <= tolerance * np.abs(wanted).max(), f"after {length} tokens"
        decoder = model._engine.decoder
        assert decoder.chunk > 1
        return decoder.model._session.program


@pytest.mark.parametrize(
    "architecture", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in ARCHITECTURES]
)
def test_prompt_and_decode_steps(architecture):
    program = assert_steps_match(tiny_model(architecture), "reference", [9, 10, 11, 20])
    assert program.state or architecture in MAY_LACK_CACHE


@pytest.mark.parametrize(
    "architecture",
    [
        "llama",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("mistral", "gemma2", "gpt_oss", "qwen3_5_text")),
    ],
)
def test_every_device(architecture, device):
    assert_steps_match(tiny_model(architecture), device, [9, 10, 11])


def test_llama_4_scales_its_queries_by_their_true_positions():
    sizes = {"num_key_value_heads": 2, "head_dim": 16, "intermediate_size_mlp": 96, "num_local_experts": 2}
    module = tiny_model("llama4_text", **sizes, no_rope_layers=[1, 0], attention_chunk_size=8, floor_scale=4)
    assert assert_steps_match(module, "reference", [9, 10, 11, 20]).state
    assert module.model.layers[1].self_attn.attn_temperature_tuning


def test_a_prompt_of_several_chunks_that_ends_at_the_last_learned_position():
    assert_steps_match(tiny_model("gpt2", num_hidden_layers=1), "reference", [298, 299])


@pytest.mark.slow
def test_bfloat16_weights_and_a_cache_of_halves(device):
    program = assert_steps_match(tiny_model().bfloat16(), device, [9, 10, 11], tolerance=1e-2, precision="fp16")
    assert {array.itemsize for array in (*program.weights.values(), *program.state.values()) if array.ndim > 1} == {2}


@pytest.mark.slow
def test_frequencies_that_depend_on_the_length_bound_the_context():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
    module, prompt = tiny_model("phi3", rope_parameters=rope, original_max_position_embeddings=20), some_tokens(16)
    model = devfw.LanguageModel(module, device="reference")
    assert model.context == 20
    assert list(model.tokens(prompt, max_new_tokens=4, stop=())) == greedy(module, prompt, 4)


@pytest.mark.parametrize("architecture", ["lfm2", pytest.param("mamba", marks=pytest.mark.slow)])
def test_a_recurrent_state_holds_nothing_of_another_text(architecture):
    module, prompts = tiny_model(architecture), [some_tokens(3, seed) for seed in range(2)]
    model = devfw.LanguageModel(module, device="reference", context=16)
    in_turns = zip(*(model.tokens(prompt, max_new_tokens=4, stop=()) for prompt in prompts), strict=True)
    assert [list(tokens) for tokens in zip(*in_turns, strict=True)] == [greedy(module, x, 4) for x in prompts]


@pytest.mark.parametrize(
    ("architecture", "sizes"),
    [
        ("bert-generation", {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}),
        ("xlnet", {"d_model": 32, "n_layer": 1, "n_head": 2}),
    ],
)
def test_a_model_whose_tokens_see_later_ones_is_refused(architecture, sizes):
    config = transformers.AutoConfig.for_model(architecture, vocab_size=50, initializer_range=0.2, **sizes)
    with pytest.raises(devfw.Unsupported, match="its tokens see later ones"):
        devfw.LanguageModel(transformers.AutoModelForCausalLM.from_config(config), device="reference", context=8)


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


@pytest.mark.slow
def test_a_model_that_changes_its_own_buffer_is_refused():
    def count_calls(module, _, result):
        return result + module.calls.add_(1)

    module = tiny_model(num_hidden_layers=1)
    module.model.norm.register_buffer("calls", torch.zeros(()))
    module.model.norm.register_forward_hook(count_calls)
    with pytest.raises(devfw.Unsupported, match=r"changes its buffer .*norm\.calls"):
        devfw.LanguageModel(module, device="reference", context=16)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["lfm2", "mamba", "granitemoehybrid", "qwen3_5_text"])
def test_a_stored_recurrent_model_in_bfloat16_starts_twice(architecture, tmp_path):
    module, prompt = tiny_model(architecture).bfloat16(), some_tokens(5)
    module.save_pretrained(tmp_path)
    wanted = greedy(module.float(), prompt, 4)
    for _ in range(2):  # The second start reads the first one's conversion.
        with devfw.LanguageModel(tmp_path, device="reference", precision="fp32", context=16) as model:
            assert list(model.tokens(prompt, max_new_tokens=4, stop=())) == wanted
    assert_steps_match(module.bfloat16(), "reference", [3, 4], tolerance=1e-2, precision="fp16")


def test_the_module_is_left_as_it_was():
    module = tiny_model(num_hidden_layers=1).half().train()
    devfw.LanguageModel(module, device="reference", context=16)
    assert (module.training, module.config._attn_implementation, module.dtype) == (True, "eager", torch.float16)


@pytest.mark.slow
def test_a_model_may_view_its_parameters_in_any_shape():
    def add_weights(layer, _, result):
        return result + layer.weight.view(-1)[5:69] * layer.gain

    module = tiny_model(num_hidden_layers=1)
    module.model.layers[0].mlp.down_proj.gain = torch.nn.Parameter(torch.tensor(3.0))
    module.model.layers[0].mlp.down_proj.register_forward_hook(add_weights)
    assert assert_steps_match(module, "reference", [4, 5]).state
