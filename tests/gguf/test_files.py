"""The tensors and the vocabulary of a GGUF file, whole, split or damaged."""

import contextlib

import gguf
import numpy as np
import pytest

import devfw
from devfw.frontends.gguf import vocabulary
from devfw.frontends.gguf.blocks import PACKERS
from devfw.frontends.gguf.file import File
from devfw.ir import ops
from devfw.program.packed import Packed
from tests.gguf.writing import KINDS, quantized


def written(path, tensors, fill=lambda writer: None, **options):
    """`tensors` has a name, a type and a shape for each."""
    writer, random = gguf.GGUFWriter(path, "llama", **options), np.random.default_rng(0)
    for name, kind, shape in tensors:
        data = quantized(random.standard_normal(shape, np.float32), kind, random)
        writer.add_tensor(name, data, raw_dtype=KINDS[kind])
    fill(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def as_node(part):
    if not isinstance(part, Packed):
        return None if part is None else ops.constant(part)
    codes, scales, offsets, high = map(as_node, (part.codes, part.scales, part.offsets, part.high))
    return ops.dequantize(codes, scales, bits=part.bits, offsets=offsets, high=high)


@pytest.mark.parametrize("kind", PACKERS)
def test_each_type_stays_packed_and_exact(kind, tmp_path):
    path = written(tmp_path / "m.gguf", [("w", kind, (2, 333, 768))])
    packed, (tensor,) = File(path).read("w"), gguf.GGUFReader(path).tensors
    assert sum(array.nbytes for array in packed.arrays("w").values()) < 1.03 * tensor.n_bytes
    np.testing.assert_array_equal(as_node(packed).value, gguf.dequantize(tensor.data, KINDS[kind]).reshape(666, 768))


@pytest.fixture
def parts(tmp_path):
    written(tmp_path / "m.gguf", [(name, "F16", (4, 32)) for name in "abc"], split_max_tensors=1)
    return sorted(tmp_path.iterdir())


def test_any_part_opens_a_split_file(parts):
    for part in parts:
        file = File(part)
        assert file.metadata["general.architecture"] == "llama"
        np.testing.assert_array_equal(file.read("c"), gguf.GGUFReader(parts[2]).tensors[0].data)


def test_a_missing_misplaced_or_renamed_part_is_named(parts):
    parts[2].replace(parts[1])
    with pytest.raises(devfw.ProgramError, match=r"m-00002-of-00003\.gguf is not part 2"):
        File(parts[0])
    parts[1].unlink()
    with pytest.raises(devfw.ProgramError, match=r"m-00002-of-00003\.gguf is missing"):
        File(parts[0])
    with pytest.raises(devfw.ProgramError, match="one of 3 parts"):
        File(parts[0].rename(parts[0].with_name("m.gguf")))


def test_another_type_is_refused_by_name(tmp_path):
    with pytest.raises(devfw.Unsupported, match="tensor w in the type TQ2_0"):
        File(written(tmp_path / "m.gguf", [("w", "TQ2_0", (2, 256))]))


def test_a_big_endian_file_is_refused(tmp_path):
    with pytest.raises(devfw.Unsupported, match="big-endian"):
        File(written(tmp_path / "m.gguf", [("w", "F32", (2, 32))], endianess=gguf.GGUFEndian.BIG))


@pytest.fixture
def small(tmp_path):
    def fill(writer):
        writer.add_token_list(["a", "b"])
        writer.add_token_scores([1.0, 2.0])

    return written(tmp_path / "m.gguf", [("v", "F32", (8,)), ("w", "Q8_0", (16, 32))], fill)


def test_a_file_that_is_cut_short_is_refused(small):
    content = small.read_bytes()
    for length in range(0, len(content), 7):
        small.write_bytes(content[:length])
        with pytest.raises(devfw.ProgramError, match=r"m\.gguf is (damaged|no GGUF)"):
            File(small)


def test_no_damaged_byte_of_the_header_gives_a_stray_error(small):
    content, refused = small.read_bytes(), 0
    for place in range(File(small).tensors["v"].start):
        for byte in (0, 0x7F, 0xFF):
            small.write_bytes(content[:place] + bytes([byte]) + content[place + 1 :])
            refused += 1
            with contextlib.suppress(devfw.Error):
                file = File(small)
                refused -= bool([file.read(name) for name in file.tensors])
    assert refused > 300


def test_a_scale_that_is_not_finite_is_damage(small):
    content, start = bytearray(small.read_bytes()), File(small).tensors["w"].start
    content[start : start + 2] = np.float16(np.nan).tobytes()
    small.write_bytes(content)
    with pytest.raises(devfw.ProgramError, match="tensor w has a scale"):
        File(small).read("w")


@pytest.mark.parametrize("has_prefix", [True, False])
def test_a_sentencepiece_vocabulary_merges_by_score(has_prefix, tmp_path):
    pieces = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -3, "bc": -2, "▁a": -4, "<0xC3>": 0, "<0xA9>": 0}
    words = ["<unk>", "<s>", "</s>", "<|end|>", "<think>", *pieces]

    def fill(writer):
        writer.add_tokenizer_model("llama")
        writer.add_token_list(words)
        writer.add_token_scores([0.0] * 5 + list(map(float, pieces.values())))
        writer.add_token_types([2, 3, 3, 3, 4] + [1] * 7 + [6] * 2)
        writer.add_bos_token_id(1)
        writer.add_eos_token_id(2)
        writer.add_add_space_prefix(has_prefix)

    file = File(written(tmp_path / "m.gguf", [("token_embd.weight", "F32", (len(words), 4))], fill))
    tokenizer, first = vocabulary.tokenizer_of(file), "▁a" if has_prefix else "a"
    encoded = tokenizer.encode("abc abé<think><|end|>")
    assert encoded.tokens == ["<s>", first, "bc", "▁", "ab", "<0xC3>", "<0xA9>", "<think>", "<|end|>"]
    assert tokenizer.decode(encoded.ids) == "abc abé<think>"
    assert vocabulary.end_tokens(file) == [2, 3]


@pytest.mark.parametrize(
    ("family", "pieces"),
    [
        ("default", ["It", "'s", "Ġ1234", "Ġ", "ĠaB", "!", "Ċ"]),
        ("smollm", ["It", "'s", "Ġ", "1", "2", "3", "4", "Ġ", "ĠaB", "!", "Ċ"]),
        ("llama-bpe", ["It", "'s", "Ġ", "123", "4", "Ġ", "ĠaB", "!Ċ"]),
        ("qwen2", ["It", "'s", "Ġ", "1", "2", "3", "4", "Ġ", "ĠaB", "!Ċ"]),
        ("tekken", ["It", "'s", "Ġ", "1", "2", "3", "4", "Ġ", "Ġa", "B", "!Ċ"]),
        ("gpt-4o", ["It's", "Ġ", "123", "4", "Ġ", "Ġa", "B", "!Ċ"]),
        ("unheard-of", None),
    ],
)
def test_each_family_cuts_text_in_its_own_way(family, pieces, tmp_path):
    def fill(writer):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(family)
        writer.add_token_list(["a"])

    file = File(written(tmp_path / "m.gguf", [("token_embd.weight", "F32", (1, 4))], fill))
    with contextlib.nullcontext() if pieces else pytest.raises(devfw.ProgramError, match=family):
        cut = vocabulary.tokenizer_of(file).pre_tokenizer.pre_tokenize_str("It's 1234  aB!\n")
        assert [piece for piece, _ in cut] == pieces
