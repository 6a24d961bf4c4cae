"""Seeded damage to real files. Each damaged file must run, or be refused with a devfw.Error, in little time and memory.

DEVFW_DAMAGE_ROUNDS sets how many times each file is damaged in the slow test.
"""

import os
import random
import shutil
import struct
import tracemalloc
import zlib

import pytest

import devfw
from devfw.cli.inputs import flat_method, random_inputs
from devfw.program.dfw.layout import TRAILER
from tests.pte.samples import FOLDER, RUNNABLE, pte

pytestmark = pytest.mark.filterwarnings("ignore::devfw.FallbackWarning")

QUICK = ["cnn_xnnpack", "encoder_vulkan", "kvcache_xnnpack", "nested_portable", "loops_portable", "int8_xnnpack"]
EXTREMES = (0, 1, 2, 7, 0xFF, 0x7FFF, 0xFFFF, 1 << 20, 1 << 28, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFE, 0xFFFFFFFF)
MOST_MEMORY = 200e6  # The files are below 100 kB.


def damaged(data, rng):
    """Most bytes of a file are weights, where damage does nothing, so aim at words that look like small integers."""
    data = bytearray(data)
    if rng.random() < 0.05:
        return data[: rng.randrange(len(data))]
    for _ in range(rng.choice((1, 1, 1, 2, 8))):
        places = [rng.randrange(len(data) // 4) * 4 for _ in range(30)]
        at = next((at for at in places if any(data[at : at + 4]) and data[at + 3] in (0, 0xFF)), places[0])
        (old,) = struct.unpack_from("<I", data, at)
        new = rng.choice((rng.choice(EXTREMES), old ^ 1 << rng.randrange(32), old + rng.choice((-4, -1, 1, 4))))
        struct.pack_into("<I", data, at, new % 2**32)
    return data


def with_right_checksum(data):
    """Damage that the checksum does not give away, as a file made to do harm would have."""
    if len(data) >= TRAILER.size:
        table_size, file_size, _, identifier = TRAILER.unpack(data[-TRAILER.size :])
        data[-TRAILER.size :] = TRAILER.pack(table_size, file_size, zlib.crc32(data[:table_size]), identifier)
    return data


def survives(path, device, *, run):
    """Whether the file was accepted."""
    try:
        program = devfw.Program.read(path)
        for name in program.methods if run else ():
            single, method = flat_method(program, name)
            with devfw.compile(single, device=device) as model:
                model(*random_inputs(method))
    except devfw.Error:
        return False
    return True


def damage_repeatedly(target, model, rounds, device="reference", mend=lambda data: data, run=True):
    original, accepted = target.read_bytes(), []
    assert survives(model, device, run=run)
    tracemalloc.start()
    try:
        for seed in range(rounds):
            target.write_bytes(mend(damaged(original, random.Random(f"{target.name} {seed}"))))
            try:
                accepted.append(survives(model, device, run=run))
                assert tracemalloc.get_traced_memory()[1] < MOST_MEMORY
            except Exception as error:
                error.add_note(f"with {target.name} damaged by seed {seed}")
                raise
    finally:
        tracemalloc.stop()
    assert not all(accepted), "the damage never mattered"


def copied(name, folder):
    for source in FOLDER.glob(f"{name}.pt[ed]"):
        shutil.copy(source, folder)
    return folder / f"{name}.pte"


def converted(name, folder):
    devfw.Program.read(pte(name)).save(folder / f"{name}.dfw")
    return folder / f"{name}.dfw"


@pytest.mark.parametrize("name", QUICK)
def test_a_damaged_pte(name, tmp_path):
    path = copied(name, tmp_path)
    damage_repeatedly(path, path, 20)


@pytest.mark.parametrize("name", ["external_portable", "external_xnnpack", "external_portable_0.6.0"])
def test_a_damaged_ptd(name, tmp_path):
    path = copied(name, tmp_path)
    damage_repeatedly(path.with_suffix(".ptd"), path, 40)


@pytest.mark.parametrize("name", QUICK[2:4])
def test_a_damaged_dfw(name, tmp_path):
    path = converted(name, tmp_path)
    damage_repeatedly(path, path, 100)


@pytest.mark.parametrize("name", QUICK[2:4])
def test_a_damaged_dfw_with_a_right_checksum(name, tmp_path):
    """Such a file may be a valid program of any size, so it is only read."""
    path = converted(name, tmp_path)
    damage_repeatedly(path, path, 60, mend=with_right_checksum, run=False)


@pytest.mark.parametrize("suffix", [".pte", ".ptd", ".dfw"])
def test_a_file_cut_anywhere_is_said_to_be(suffix, tmp_path):
    path = (converted if suffix == ".dfw" else copied)("external_portable", tmp_path)
    target = path.with_suffix(suffix)
    whole = target.read_bytes()
    for length in (*range(1, 64), *range(64, len(whole) - 8, 97)):
        target.write_bytes(whole[:length])
        with pytest.raises(devfw.ProgramError, match="cut short"):
            devfw.Program.read(path)


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNNABLE)
def test_every_pte_damaged(name, tmp_path):
    path = copied(name, tmp_path)
    damage_repeatedly(path, path, int(os.environ.get("DEVFW_DAMAGE_ROUNDS", "30")))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kvcache_xnnpack", "cnn_xnnpack", "encoder_portable", "cached_vulkan"])
def test_damage_that_reaches_a_device(name, device, tmp_path):
    path = copied(name, tmp_path)
    damage_repeatedly(path, path, 40, device)
