"""Many texts at once: each gets the tokens that it would get alone, and what is in the cache is not read again."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

import devfw
from devfw.language.decoder import IDLE, Decoder
from tests.language.test_halves import LOUD, overflowing_on_one_token, wide_greedy
from tests.language.tiny import greedy, some_tokens, tiny_model, tiny_tokenizer


@pytest.fixture(scope="module")
def module():
    return tiny_model(num_hidden_layers=1, max_position_embeddings=600)


@pytest.fixture(scope="module")
def model(module):
    with devfw.LanguageModel(module, tokenizer=tiny_tokenizer(), device="reference", context=600, slots=4) as ready:
        yield ready


@pytest.fixture
def calls(monkeypatch):
    """What reaches the device: the tokens of each chunk of a prompt as a list, and the count of each batch."""
    made, read, decode = [], Decoder.read, Decoder.decode

    def noted_read(self, tokens, start, **more):
        made.extend([tokens] * (len(tokens) > 1))
        return read(self, tokens, start, **more)

    def noted_decode(self, tokens, positions, **more):
        made.append(len(positions) - positions.count(IDLE))
        return decode(self, tokens, positions, **more)

    monkeypatch.setattr(Decoder, "read", noted_read)
    monkeypatch.setattr(Decoder, "decode", noted_decode)
    return made


def in_turns(streams):
    return [
        [token for token in tokens if token is not None]
        for tokens in zip(*itertools.zip_longest(*streams), strict=True)
    ]


def assert_any_order_is_right(model, module, count, longest):
    """Texts with and without common starts come, go on from each other, wait and leave at random."""
    draw, open_ones, known = random.Random(0), [], [some_tokens(longest // 2, 99)]
    while count or open_ones:
        if count and draw.random() < 0.3:
            start = draw.choice(known)[: draw.choice([0, 20, longest])]
            prompt, count = (start + some_tokens(draw.randint(1, longest // 2), count))[:longest], count - 1
            wanted = greedy(module, prompt, draw.randint(1, 12))
            known.append(prompt + wanted)
            open_ones.append((model.tokens(prompt, max_new_tokens=len(wanted), stop=()), iter(wanted)))
        elif open_ones:
            stream, wanted = pair = draw.choice(open_ones)
            token = next(stream, None)
            assert token == next(wanted, None)
            if token is None or draw.random() < 0.05:
                open_ones.remove(pair)


def test_texts_come_and_go_in_any_order(model, module):
    assert_any_order_is_right(model, module, 30, 300)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["lfm2", "gpt2", "gpt_oss", "granitemoehybrid"])
def test_so_do_those_of_other_kinds_of_model(architecture):
    module = tiny_model(architecture)
    with devfw.LanguageModel(module, device="reference", context=90, slots=3) as model:
        assert_any_order_is_right(model, module, 12, 70)


@pytest.mark.against_reference
@pytest.mark.parametrize("architecture", ["llama", pytest.param("mixtral", marks=pytest.mark.slow)])
def test_on_every_device(architecture, device):
    module = tiny_model(architecture, num_hidden_layers=1)
    prompts = [some_tokens(20, 9) + some_tokens(length, length) for length in (3, 12, 7)]
    with devfw.LanguageModel(module, device=device, context=48, slots=3, strict=True) as model:
        answers = in_turns([model.tokens(prompt, max_new_tokens=8, stop=()) for prompt in prompts])
    assert answers == [greedy(module, prompt, 8) for prompt in prompts]


def test_streams_share_their_steps_and_their_common_start(model, module, calls):
    prompts = [some_tokens(64, 50) + some_tokens(5, seed) for seed in range(4)]
    answers = in_turns([model.tokens(prompt, max_new_tokens=20, stop=()) for prompt in prompts])
    assert answers == [greedy(module, prompt, 20) for prompt in prompts]
    assert [len(call) for call in calls if isinstance(call, list)] == [69, 5, 5, 5]
    assert calls.count(4) >= 15


def test_a_long_prompt_does_not_hold_up_the_others(model, calls):
    short = model.tokens(some_tokens(3, 60), max_new_tokens=9, stop=())
    next(short)
    next(model.tokens(some_tokens(590, 61), max_new_tokens=1))
    assert [len(call) if isinstance(call, list) else "token" for call in calls] == [
        3,
        256,
        "token",
        256,
        "token",
        78,
        "token",
    ]


def test_threads_get_their_own_samples(model):
    def sample(seed):
        return list(
            model.tokens(some_tokens(4 + seed, seed), max_new_tokens=15, temperature=seed % 2, seed=seed, stop=())
        )

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(sample, range(12))) == list(map(sample, range(12)))


@pytest.mark.parametrize("architecture", ["llama", pytest.param("lfm2", marks=pytest.mark.slow)])
def test_a_second_turn_reads_only_its_new_tokens(architecture, calls):
    tokenizer, letters = tiny_tokenizer(), dict.fromkeys(tiny_tokenizer()("abcdefgh").input_ids, 50)
    tokenizer.chat_template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"
    model = devfw.LanguageModel(tiny_model(architecture), tokenizer=tokenizer, device="reference", context=64)
    messages = [{"role": "user", "content": "How are you?"}]
    first = model.complete(messages, max_new_tokens=6, logit_bias=letters)
    calls.clear()
    messages += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "Why?"}]
    second = model.complete(messages, max_new_tokens=1)
    assert calls == [first.tokens[-1:] + tokenizer("<user>Why?<assistant>").input_ids]
    assert (first.cached_tokens, second.cached_tokens) == (0, first.prompt_tokens + 5)


def test_a_text_that_overflows_fails_alone():
    module = overflowing_on_one_token()
    with devfw.LanguageModel(module, device="reference", context=40, precision="fp16", slots=2) as model:
        calm = model.tokens([9, 33], max_new_tokens=9, stop=())
        loud = model.tokens([17], max_new_tokens=9, logit_bias={LOUD: 1e4})
        first = next(calm)
        assert next(loud) == LOUD
        with pytest.raises(devfw.Error, match="overflowed"):
            next(loud)
        assert [first, *calm] == wide_greedy(module, [9, 33], 9)


def test_a_start_makes_one_plan_and_it_reads_prompts_of_any_length(module):
    with devfw.LanguageModel(module, device="cpu", context=600) as model:
        for length in (40, 5, 590):
            prompt = some_tokens(length, length)
            assert list(model.tokens(prompt, max_new_tokens=1, stop=())) == greedy(module, prompt, 1)
        assert model._engine.decoder.model._session.plans_made == 1


def test_a_repeated_prompt_needs_no_further_plan(module):
    prompt = some_tokens(9, 9)
    with devfw.LanguageModel(module, device="cpu", context=600) as model:
        for _ in range(2):
            assert list(model.tokens(prompt, max_new_tokens=3, stop=())) == greedy(module, prompt, 3)
        assert model._engine.decoder.model._session.plans_made == 2
