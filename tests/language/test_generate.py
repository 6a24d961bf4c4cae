"""Generation, as its users meet it."""

import numpy as np
import pytest
import torch
import transformers
from typer.testing import CliRunner

import devfw
from devfw.cli import app
from devfw.language.sampling import Sampling
from tests.language.tiny import greedy, some_tokens, tiny_model, tiny_tokenizer


@pytest.fixture(scope="module")
def module():
    return tiny_model(num_hidden_layers=1)


@pytest.fixture(scope="module")
def folder(module, tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    module.save_pretrained(path)
    tiny_tokenizer().save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def model(folder):
    with devfw.LanguageModel(folder, device="reference", context=40) as ready:
        yield ready


def expected_text(module, prompt, count):
    tokenizer = tiny_tokenizer()
    return tokenizer.decode(greedy(module, tokenizer(prompt)["input_ids"], count), skip_special_tokens=True)


def command(*arguments):
    return CliRunner().invoke(app, ["generate", *map(str, arguments)])


def test_the_chat_template_is_used_unless_raw(model, module):
    chat = expected_text(module, "<user>Hello<assistant>", 8)
    assert model.generate("Hello", max_new_tokens=8) == chat
    assert model.generate([{"role": "user", "content": "Hello"}], max_new_tokens=8) == chat
    assert model.generate("Hello", raw=True, max_new_tokens=8) == expected_text(module, "Hello", 8) != chat


def test_a_stop_token_ends_the_text(model, module):
    wanted = greedy(module, some_tokens(5), 6)
    assert list(model.tokens(some_tokens(5), stop=wanted[3:4])) == wanted[: wanted.index(wanted[3])]


def test_streams_may_take_turns(model, module):
    prompts = [some_tokens(5, seed) for seed in (1, 2)]
    pairs = zip(*(model.tokens(prompt, max_new_tokens=5, stop=()) for prompt in prompts), strict=True)
    assert [list(tokens) for tokens in zip(*pairs, strict=True)] == [greedy(module, prompt, 5) for prompt in prompts]


def test_a_seed_repeats_a_sample(model):
    def sample(seed, **more):
        return list(model.tokens([9], max_new_tokens=12, temperature=2.0, seed=seed, stop=(), **more))

    assert sample(1) == sample(1) != sample(2)
    assert sample(1, top_k=1) == sample(2, top_p=1e-6) == list(model.tokens([9], max_new_tokens=12, stop=()))


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"temperature": 1}, [2, 4, 1, 3]),
        ({"temperature": 0.5}, [4, 16, 1, 9]),
        ({"top_k": 3}, [2, 4, 0, 3]),
        ({"top_p": 0.6}, [0, 4, 0, 3]),
        ({"top_k": 2, "top_p": 0.55}, [0, 1, 0, 0]),
        ({"min_p": 0.6}, [0, 4, 0, 3]),
        ({"min_p": 0.5, "temperature": 0.5}, [0, 16, 0, 9]),
    ],
)
def test_samples_follow_the_distribution(settings, weights):
    logits, random = np.log(np.float32([2, 4, 1, 3])), np.random.default_rng(0)
    counts = np.bincount([Sampling(**settings).draw(logits, random) for _ in range(3000)], minlength=4)
    np.testing.assert_allclose(counts / 3000, np.divide(weights, sum(weights)), atol=0.03)
    assert list(counts == 0) == [weight == 0 for weight in weights]


def test_the_repetition_penalty_is_that_of_transformers(model, module):
    prompt, settings = some_tokens(20), {"max_new_tokens": 12, "repetition_penalty": 3.0}
    wanted = module.generate(torch.tensor([prompt]), do_sample=False, eos_token_id=None, **settings)[0, 20:].tolist()
    assert list(model.tokens(prompt, stop=(), **settings)) == wanted != greedy(module, prompt, 12)


@pytest.mark.parametrize(
    ("settings", "token"),
    [
        ({}, 0),
        ({"presence_penalty": 1.5}, 0),
        ({"presence_penalty": 2.5}, 2),
        ({"frequency_penalty": 0.8}, 1),
        ({"frequency_penalty": 0.8, "presence_penalty": 0.5}, 2),
        ({"logit_bias": {0: -np.inf, 2: 0.5}}, 1),
        ({"logit_bias": {2: 3}}, 2),
    ],
)
def test_penalties_count_the_answer_and_not_the_prompt(settings, token):
    assert Sampling(**settings).choose(np.float32([3, 2, 1]), [2, 2, 0, 0, 0, 1], 2, None) == token


def test_log_probabilities_are_the_models_own(model, module):
    done = model.complete("Hi", max_new_tokens=3, logprobs=2, temperature=3, seed=0, presence_penalty=1, stop=())
    text = tiny_tokenizer()("<user>Hi<assistant>").input_ids + done.tokens
    wanted = module(torch.tensor([text])).logits[0, 3:-1].log_softmax(-1).detach()
    assert (done.prompt_tokens, done.finish_reason, [score.token for score in done.logprobs]) == (4, "length", text[4:])
    for score, row in zip(done.logprobs, wanted, strict=True):
        assert list(score.top) == row.topk(2).indices.tolist()
        np.testing.assert_allclose([score.logprob, *score.top.values()], row[[score.token, *score.top]], atol=1e-4)


def test_the_end_of_the_context(model, module):
    with pytest.warns(UserWarning, match="context of 40 tokens is full"):
        assert list(model.tokens(some_tokens(37), stop=())) == greedy(module, some_tokens(37), 3)
    with pytest.raises(devfw.InputError, match="too long: it has 40 tokens, and the context holds 40"):
        model.tokens(some_tokens(40))


@pytest.mark.parametrize(
    "settings",
    [
        *({"temperature": -1}, {"temperature": np.nan}, {"top_k": -1}, {"top_p": 0}, {"max_new_tokens": 1.5}),
        *({"min_p": 2}, {"repetition_penalty": 0}, {"presence_penalty": np.inf}, {"frequency_penalty": "1"}),
        *({"logit_bias": bias} for bias in ([1], {"a": 1}, {1: np.nan}, {1: None}, {9999: 1})),
    ],
)
def test_bad_settings_are_named(model, settings):
    with pytest.raises(devfw.InputError, match=next(iter(settings))):
        model.stream("Hello", **settings)


def test_a_bad_token_leaves_the_model_usable(model, module):
    with pytest.raises(devfw.InputError, match="out of range"):
        list(model.tokens([5, 9999]))
    assert list(model.tokens([9], max_new_tokens=3, stop=())) == greedy(module, [9], 3)


def test_one_call_from_python(module):
    text = devfw.generate(module, "Hi", tokenizer=tiny_tokenizer(), raw=True, max_new_tokens=5, device="reference")
    assert text == expected_text(module, "Hi", 5)


def test_the_command_prints_the_text_and_the_rate_apart(folder, module):
    result = command(folder, "--prompt", "Hi", "--device", "reference", "--max-new-tokens", 6, "--temperature", 0)
    assert result.stdout == expected_text(module, "<user>Hi<assistant>", 6) + "\n"
    assert "4 tokens in, 6 out" in result.stderr and "tokens/s" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prompt", "x" * 400], "the prompt is too long: it has 402 tokens, and the context holds 300"),
        (["--prompt", "", "--raw"], "the prompt is empty"),
        (["--prompt", "Hi", "--weights", "int5"], "Valid choices: int8, int4"),
        (["--prompt", "Hi", "--top-p", "2"], "top_p must be"),
    ],
)
def test_the_command_refuses_bad_input(folder, arguments, message):
    result = command(folder, *arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr


def test_what_is_no_language_model_is_refused(tmp_path, module):
    def refusal(path):
        with pytest.raises(devfw.Error) as caught:
            devfw.generate(path, "Hi", device="reference")
        return str(caught.value)

    assert "no folder" in refusal(tmp_path / "absent")
    assert "no config.json" in refusal(tmp_path)
    transformers.BertConfig().save_pretrained(tmp_path)
    assert "not a causal language model" in refusal(tmp_path)
    module.config.save_pretrained(tmp_path)
    assert "tokenizer" in refusal(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    assert "cannot read the weights" in refusal(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_64_greedy_tokens_equal_those_of_transformers(name, device):
    if device == "reference":
        pytest.skip("the reference backend is too slow for a real model")
    prompt = transformers.AutoTokenizer.from_pretrained(name)("The history of the bicycle began", return_tensors="pt")
    module = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    wanted = module.generate(**prompt, max_new_tokens=64, do_sample=False)[0].tolist()
    with devfw.LanguageModel(name, device=device, precision="fp32", strict=True, context=128) as model:
        tokens = list(model.tokens(wanted[:-64], max_new_tokens=64))
    assert tokens == wanted[-64:]
    assert len(wanted) == prompt["input_ids"].shape[1] + 64
