"""Caches and stores that are saved, pickled or copied."""

import copy
import io
import pickle
import zlib
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import keysift
from hf.ambient import every_state
from keysift import KVCache, PagedCache, Store
from keysift.cache import file, snapshot
from test_cache import Memory, assert_same_rows, stored
from test_examples import python_blocks

STORED = Path(__file__).parent / "stored" / "paged-cache-1.safetensors"
FORMATS = {"plain": torch.float32, (0, "k"): torch.int8, ((1, None), "v"): torch.float8_e4m3fn, 7: torch.bfloat16}
TOKENS = {1: list(range(10)), 2: [0, 1, 2, 3, 4, 5, 20], 3: [4, 5, 6, 7, 8, 9], 4: []}


def write_tokens(cache, sequence, values):
    rows = cache.extend([sequence], len(values))
    x = torch.tensor(values, dtype=torch.float32, device=cache.device)[:, None, None].repeat(1, 1, 2)
    for name in FORMATS:
        keysift.append(cache[name], x, rows)
    keysift.pool_keys(cache["plain"], rows, block_size=2, out=cache["pooled"])


def used_cache(device="cpu"):
    """`TOKENS` in four of 32 pages, with forks, a window, an empty sequence and ids that were freed."""
    cache = PagedCache(32, 4, device=device)
    for name, dtype in FORMATS.items():
        cache.add_store(name, 1, 2, dtype)
    cache.add_store("pooled", 1, 2, torch.float32, block_size=2)
    write_tokens(cache, cache.add(), [99] * 5)
    write_tokens(cache, cache.add(), TOKENS[1])
    write_tokens(cache, cache.fork(1, 6), [20])
    cache.free_before(cache.fork(1), 5)
    cache.add()
    cache.free(cache.add())
    cache.free(0)
    return cache


def assert_continues(cache):
    """That it is `used_cache`, and behaves as that would."""
    assert [cache.length(sequence) for sequence in TOKENS] == [10, 7, 10, 0]
    assert (cache.num_pages - cache.free_pages, cache.add()) == (4, 6)
    write_tokens(cache, 3, [30])  # into a page that it shares
    for sequence, values in (TOKENS | {3: [*TOKENS[3], 30]}).items():
        for name in FORMATS:
            assert stored(cache, name, sequence) == pytest.approx(values, rel=2**-10)  # int8's float16 scale
    assert stored(cache, "pooled", 2, 2) == [0.5, 2.5, 4.5]
    for sequence in TOKENS:
        cache.free(sequence)
    assert cache.free_pages == cache.num_pages


def through_torch(value, **options):
    torch.save(value, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), **options)


every_copier = pytest.mark.parametrize(
    "copier",
    [through_torch, lambda x: pickle.loads(pickle.dumps(x)), copy.deepcopy],
    ids=["torch", "pickle", "deepcopy"],
)


@pytest.fixture
def path(tmp_path):
    used_cache().save(tmp_path / "cache.safetensors")
    return tmp_path / "cache.safetensors"


@pytest.mark.large
@pytest.mark.parametrize("piece_bytes", [1, 100, file.PIECE_BYTES])
def test_a_loaded_cache_has_the_same_pages_and_bytes(device, tmp_path, monkeypatch, piece_bytes):
    monkeypatch.setattr(file, "PIECE_BYTES", piece_bytes)
    cache = used_cache(device)
    cache.save(str(tmp_path / "cache"))
    loaded = PagedCache.load(str(tmp_path / "cache"))
    assert (repr(loaded), loaded.nbytes, loaded.device) == (repr(cache), cache.nbytes, device)
    rows = loaded.rows(list(TOKENS), 0)
    assert_same_rows(rows, cache.rows(list(TOKENS), 0))
    used = rows.page_table[rows.page_table >= 0]
    for name in FORMATS:
        assert loaded[name].format == cache[name].format
        assert torch.equal(loaded[name].dequantize()[used], cache[name].dequantize()[used])
    assert_continues(loaded)
    assert_continues(PagedCache.load(tmp_path / "cache", device="cpu"))
    assert_continues(PagedCache.load(STORED, device=device))


def test_the_file_is_safetensors_with_only_the_pages_in_use(path):
    with safe_open(path, "pt") as opened:
        assert (opened.metadata()["format"], opened.metadata()["version"]) == ("keysift-paged-cache", "1")
    assert load_file(path)["stores.0.data"][:, 0, 0, 0].tolist() == [0, 4, 8, 4]


def test_it_loads_into_a_pool_of_another_size(path):
    assert_continues(small := PagedCache.load(path, num_pages=5))
    assert small.num_pages == len(small["plain"].data) == 5
    with pytest.raises(ValueError, match="num_pages is 3; it must be at least the 4 in use"):
        PagedCache.load(path, num_pages=3)


def test_an_empty_cache(path):
    cache = PagedCache(0)
    cache.add_store("k", 2, 8, torch.int8)
    cache.save(path)
    for each in (PagedCache.load(path), through_torch(cache)):
        assert (repr(each), each["k"].format) == (repr(cache), cache["k"].format)


@every_state
def test_a_cache_loaded_under_any_defaults_continues_outside_them(state, path):
    cache = used_cache()
    with state():
        cache.save(path)
        copies = [PagedCache.load(path), copy.deepcopy(cache)]
    for each in copies:
        assert_continues(each)


def test_a_loaded_cache_does_not_depend_on_its_file(path):
    cache = PagedCache.load(path)
    path.write_bytes(bytes(path.stat().st_size))
    assert_continues(cache)


def test_saving_and_loading_need_room_for_only_a_few_pieces(path, monkeypatch):
    monkeypatch.setattr(file, "PIECE_BYTES", 1 << 14)
    cache = PagedCache(64, 16)
    cache.add_store("k", 1, 256, torch.float32).data.normal_()
    cache.extend([cache.add()], 1024)
    with Memory(room=3 << 14):
        cache.save(path)
    sizes, crc32 = [], zlib.crc32
    monkeypatch.setattr(zlib, "crc32", lambda data, start=0: sizes.append(len(data)) or crc32(data, start))
    assert torch.equal(PagedCache.load(path)["k"].data, cache["k"].data)
    assert max(sizes) == 1 << 14


def test_a_save_that_fails_leaves_the_old_file(path):
    cache, before = used_cache(), path.read_bytes()
    cache.add()
    with pytest.raises(torch.OutOfMemoryError), Memory(fails_at=6):
        cache.save(path)
    cache.add_store(frozenset(), 1, 2, torch.int8)
    with pytest.raises(TypeError, match=r"a store is named frozenset\(\)"):
        cache.save(path)
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], before)


def test_paths_that_are_no_files(tmp_path):
    with pytest.raises(FileExistsError, match="not a regular file"):
        used_cache().save(tmp_path)
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        used_cache().save(tmp_path / "absent" / "cache")
    with pytest.raises(ValueError, match="not a regular file"):
        PagedCache.load(tmp_path)
    with pytest.raises(FileNotFoundError, match="absent"):
        PagedCache.load(tmp_path / "absent")


def test_damage_anywhere_is_noticed(path):
    whole = path.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole))]
    for data in [*flipped, b"", whole[:100], whole[:-1], whole + b"\0"]:
        path.write_bytes(data)
        with pytest.raises(ValueError, match=r"cache\.safetensors (is damaged|is cut off|is a safetensors|has format)"):
            PagedCache.load(path)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        (None, "is a safetensors file, and not one that PagedCache.save wrote"),
        ({"format": "pt"}, "of the format 'pt'"),
        ({"format": "keysift-paged-cache", "version": "2"}, "version '2'; this keysift reads version 1"),
        ({"format": "keysift-paged-cache", "version": "1"}, "is damaged.*checksums"),
    ],
)
def test_a_foreign_file_is_refused(path, metadata, message):
    save_file({"weight": torch.zeros(2)}, path, metadata)
    with pytest.raises(ValueError, match=message):
        PagedCache.load(path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_pages": 3}, "is damaged: pages has a value"),
        ({"page_size": 1}, "is damaged: its sequences need more pages"),
        ({"next_id": 2}, "is damaged: a sequence's id is 2"),
        ({"stores": [{}]}, "is damaged: it lacks 'name'"),
        ({"device": "cuda:99"}, "was saved from 'cuda:99', which is not available here; pass a device"),
    ],
)
def test_contents_that_cannot_be_are_refused_whatever_their_checksum(path, changes, message):
    contents, parts = snapshot.pack(used_cache()._snapshot())
    file.write(path, snapshot.FORMAT, contents | changes, parts)
    with pytest.raises(ValueError, match=message):
        PagedCache.load(path)


@pytest.mark.large
@every_copier
def test_a_copied_cache_is_independent_and_refills_its_own_rows(device, copier):
    cache = used_cache(device)
    fixed = cache.rows([1], out=cache.static_rows(2, 16))
    copied = copier(cache)
    assert_continues(cache)
    assert_same_rows(copied.rows([2, 3], out=copy.deepcopy(fixed)), copied.rows([2, 3]))
    assert_same_rows(copied.rows([3], out=pickle.loads(pickle.dumps(fixed))), copied.rows([3]))
    assert_continues(copied)


def test_map_location_moves_the_cache_with_its_stores():
    cache = through_torch(used_cache(), map_location="meta")
    assert cache.device == cache[0, "k"].scale.device == cache.rows([1]).ends.device == torch.device("meta")


def layouts():
    names = {}
    for block in python_blocks("docs/formats.md"):
        exec(block, names)
    return {name: value for name, value in names.items() if isinstance(value, Store | KVCache)}


@every_copier
@pytest.mark.parametrize("name", ["store", "per_tensor", "kv", "index_keys", "mla", "mla_bf16", "int8_keys"])
def test_a_copy_keeps_every_layout(copier, name):
    def stores(value):
        return [value] if isinstance(value, Store) else list(filter(None, [value.k, value.v, value.rope]))

    original, rows = layouts()[name], keysift.Rows(torch.tensor([3]), page_table=torch.tensor([[1]]))
    for store in stores(original):
        keysift.append(store, torch.randn(1, *store.data.shape[2:]), rows)
    for store, copied in zip(stores(original), stores(copier(original)), strict=True):
        before, x = store.dequantize().clone(), torch.randn(1, *store.data.shape[2:])
        assert (copied.format, copied.data.stride()) == (store.format, store.data.stride())
        assert torch.equal(copied.dequantize(), before)
        keysift.append(copied, x, rows)
        assert torch.equal(store.dequantize(), before)
        keysift.append(store, x, rows)
        assert torch.equal(copied.dequantize(), store.dequantize())


@pytest.mark.parametrize("copier", [through_torch, copy.deepcopy])
def test_views_of_one_buffer_stay_so_and_compiled_code_writes_them(copier):
    kv, rows = layouts()["mla"], keysift.Rows(torch.tensor([3]), page_table=torch.tensor([[1]]))
    copied, x = copier(kv), torch.randn(1, 1, 576)
    assert copied.rope.data.data_ptr() - copied.k.data.data_ptr() == 528

    def write(kv):
        keysift.append(kv.k, x[..., :512], rows)
        keysift.append(kv.rope, x[..., 512:], rows)

    write(kv)
    torch.compile(write, fullgraph=True, backend="aot_eager")(copied)
    assert torch.equal(copied.k.dequantize(), kv.k.dequantize())
    assert torch.equal(copied.rope.data, kv.rope.data)


SKETCHES = {"two": (80, 2), "four": (64, 4)}


def sketched_key(value, dim):
    return (torch.arange(dim) * (value + 3) % 17 - 8.0).view(1, 1, dim)


def sketched_cache():
    """A sequence of the keys 0 to 2, and a fork whose last is 9. It has had to grow, and to copy a page."""
    cache = PagedCache(1, 4)
    for name, (dim, bits) in SKETCHES.items():
        cache.add_store(name, 1, dim, bits=bits)

    def write(sequence, value):
        rows = cache.extend([sequence])
        for name, (dim, _) in SKETCHES.items():
            keysift.append(cache[name], sketched_key(value, dim), rows)

    sequence = cache.add()
    for value in range(3):
        write(sequence, value)
    cache.grow(1)
    write(cache.fork(sequence, 2), 9)
    return cache


@pytest.mark.parametrize("is_stored", [False, True], ids=["new", "stored"])
def test_saved_sketches_are_those_that_are_made_today(is_stored, path):
    sketched_cache().save(path)
    cache = PagedCache.load(STORED.with_name("sketch-1.safetensors") if is_stored else path)
    for sequence, values in enumerate([(0, 1, 2), (0, 1, 9)]):
        page = cache.rows([sequence]).page_table[0, 0]
        for name, (dim, bits) in SKETCHES.items():
            keys = torch.cat([sketched_key(value, dim) for value in values])
            assert torch.equal(cache[name].dequantize()[page, :3], keysift.sketch(keys, bits=bits).dequantize())
            assert (cache[name].dequantize()[page, :3] - keys).norm() < 0.4 * keys.norm()


def test_a_sketch_of_another_version_is_refused(path, monkeypatch):
    with monkeypatch.context() as later:
        later.setitem(snapshot._SKETCH_FORMAT, "version", "2")
        sketched_cache().save(path)
    with pytest.raises(ValueError, match=r"'version': '2'.*this keysift reads.*'version': '1'"):
        PagedCache.load(path)
