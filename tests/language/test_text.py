"""Decoding tokens as they come, and ending the text."""

import random

import pytest
import tokenizers
import torch
import transformers
from tokenizers import decoders, normalizers
from typer.testing import CliRunner

import devfw
from devfw.cli import app
from devfw.language.text import Cut, Pieces
from devfw.language.tokenizer import storable
from tests.language.tiny import tiny_tokenizer

WORDS = ["<unk>", "<s>", "</s>", "<turn>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab"]
END, TURN = WORDS.index("</s>"), WORDS.index("<turn>")
ANSWER = "ab a\n鰻<turn>b\nab"


def byte_fallback_tokenizer():
    """Built like that of Llama 2."""
    vocabulary = {word: token for token, word in enumerate(WORDS)}
    model = tokenizers.models.BPE(vocabulary, [("a", "b"), ("▁", "a")], unk_token="<unk>", byte_fallback=True)
    core = tokenizers.Tokenizer(model)
    core.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    core.add_special_tokens(WORDS[:4])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")


def pieces_of(source, prompt, tokens):
    pieces = Pieces(source.text_of, prompt)
    return [piece for piece in [*map(pieces.add, tokens), pieces.rest()] if piece]


@pytest.mark.parametrize("make", [byte_fallback_tokenizer, tiny_tokenizer])
def test_any_text_after_any_prompt_comes_back_whole(make):
    source, draw = storable(make()), random.Random(0)
    for _ in range(200):
        prompt, answer = ("".join(draw.choices("ab  \né鳥鯨🙂\ufffd", k=draw.randint(1, n))) for n in (5, 30))
        assert "".join(pieces_of(source, source.encode(prompt, raw=True), source.encode(answer, raw=True))) == answer


def test_each_character_comes_with_its_last_byte():
    source, text = storable(byte_fallback_tokenizer()), "鰻🙂é\n" * 12
    assert list(pieces_of(source, source.encode("a鳥鯨", raw=True), source.encode(text, raw=True))) == list(text)


def test_broken_bytes_spoil_nothing_that_came_before_or_follows_a_word():
    source = storable(byte_fallback_tokenizer())
    bird, a = source.encode("鳥", raw=True), source.encode("a", raw=True)
    assert "".join(pieces_of(source, bird, bird + bird[:1])) == "鳥\ufffd"
    assert "".join(pieces_of(source, bird, bird + bird[1:2] + a + bird)) == "鳥\ufffda鳥"


@pytest.mark.parametrize(
    ("stops", "pieces", "shown"),
    [
        (["END"], ["aE", "N", "Db"], ["a"]),
        (["END"], ["aE", "N", "d", "E"], ["a", "ENd", "E"]),
        (["aab"], ["a", "a", "a", "b"], ["a"]),
        (["c", "b"], ["abc"], ["a"]),
        (["a"], ["a"], []),
        ([], ["a", "b"], ["a", "b"]),
    ],
)
def test_what_may_start_a_stop_string_is_held_back(stops, pieces, shown):
    cut = Cut(stops)
    passed = [cut.add(piece) for piece in pieces if not cut.is_found]
    assert [piece for piece in (*passed, cut.held) if piece] == shown


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model that answers a prompt of one token with `ANSWER`, its end token, and then one "a" after another."""
    tokenizer, path, size = byte_fallback_tokenizer(), tmp_path_factory.mktemp("reciter"), len(WORDS)
    config = transformers.GPT2Config(
        n_layer=1, n_embd=size, n_head=1, n_inner=4, vocab_size=size, n_positions=32, bos_token_id=1, eos_token_id=END
    )
    module = transformers.GPT2LMHeadModel(config).requires_grad_(False)
    for name, weight in module.named_parameters():
        weight.fill_(name.endswith("ln_f.weight"))
    module.transformer.wte.weight.copy_(torch.eye(size))
    recited = [*tokenizer(ANSWER).input_ids, END, *[WORDS.index("a")] * 32][:32]
    module.transformer.wpe.weight[range(32), recited] = 9
    module.save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def model(folder):
    with devfw.LanguageModel(folder, device="reference") as ready:
        yield ready


@pytest.mark.parametrize(
    ("stop", "answer"),
    [
        (None, "ab a\n鰻b\nab"),
        (["\n"], "ab a"),
        ("\nab", "ab a\n鰻b"),
        (("鰻", "b a"), "a"),
        (["absent", "abc"], "ab a\n鰻b\nab"),
        ("<turn>", "ab a\n鰻"),
        ([TURN], "ab a\n鰻"),
        (torch.tensor([TURN]), "ab a\n鰻"),
        (["absent", TURN], "ab a\n鰻"),
        ((), "ab a\n鰻b\nabaa"),
        ([1], "ab a\n鰻b\nabaa"),
    ],
)
def test_where_an_answer_ends(model, stop, answer):
    count = len(byte_fallback_tokenizer()(ANSWER).input_ids) + 3
    assert model.generate("b", stop=stop, max_new_tokens=count) == answer


def test_stop_strings_in_one_call_and_in_the_command(folder):
    assert devfw.generate(folder, "b", stop=iter(["鰻"]), device="reference") == "ab a\n"
    arguments = ["generate", str(folder), "--prompt", "b", "--device", "reference"]
    assert CliRunner().invoke(app, [*arguments, "--stop", "2", "--stop", "鰻b"]).stdout == "ab a\n\n"
    assert CliRunner().invoke(app, arguments).stdout == "ab a\n鰻b\nab\n"


@pytest.mark.parametrize("stop", ["", [""], [1.5], b"\n", [["a"]]])
def test_a_stop_that_means_nothing_is_refused(model, stop):
    with pytest.raises(devfw.InputError, match="stop takes"):
        model.stream("b", stop=stop)


def test_tokens_has_no_text_to_stop_at(model):
    with pytest.raises(devfw.InputError, match="stops at ids"):
        model.tokens([5], stop=["\n"])


def test_an_unknown_keyword_is_refused_before_anything_is_read(model, tmp_path):
    calls = [
        lambda **typo: model.generate("b", **typo),
        lambda **typo: model.stream("b", **typo),
        lambda **typo: model.tokens([5], **typo),
        lambda **typo: devfw.generate(tmp_path / "absent", "b", **typo),
    ]
    for call in calls:
        with pytest.raises(devfw.InputError, match=r"no keyword 'max_tokens'\. Did you mean 'max_new_tokens'"):
            call(max_tokens=3)
    with pytest.raises(devfw.InputError, match="Did you mean 'context'"):
        devfw.LanguageModel(tmp_path / "absent", contxt=3)


@pytest.mark.parametrize("make", [byte_fallback_tokenizer, tiny_tokenizer])
def test_the_bytes_of_tokens_add_up_to_their_text(make):
    source, text = storable(make()), " a 鰻\n🙂é­ab"
    assert b"".join(map(source.bytes_of, source.encode(text, raw=True))) == text.encode()
