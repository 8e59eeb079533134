"""`PagedCache` against plain lists."""

import weakref
from collections import Counter

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from torch.utils._python_dispatch import TorchDispatchMode

import keysift
from hf.ambient import every_state
from keysift import KVCache, PagedCache


def stored(cache, name, sequence, block_size=1):
    """The first value of each of a sequence's entries, but for those on absent pages."""
    table = cache.rows([sequence], 0).page_table[0].cpu()
    last = torch.arange(cache.length(sequence) // block_size) * block_size + block_size - 1
    last = last[table[last // cache.page_size] >= 0]
    values = cache[name].dequantize().cpu()
    return values[table[last // cache.page_size], last % cache.page_size // block_size, 0, 0].tolist()


def assert_same_rows(rows, expected):
    """`rows` may go on with empty rows and absent pages."""
    count, pad = len(expected.ends), torch.nn.functional.pad
    assert torch.equal(rows.ends, pad(expected.ends, (0, len(rows.ends) - count)))
    assert torch.equal(rows.sequences[:count], expected.sequences)
    (lines, width), table = rows.page_table.shape, expected.page_table
    assert torch.equal(rows.page_table, pad(table, (0, width - table.shape[1], 0, lines - len(table)), value=-1))


class Machine(RuleBasedStateMachine):
    """Every token is a new number, so a write that lands in the wrong page shows."""

    @initialize(page_size=st.sampled_from([1, 4, 8]), block_size=st.sampled_from([2, 8]), pages=st.integers(0, 12))
    def start(self, page_size, block_size, pages):
        self.cache, self.block_size, self.tokens = PagedCache(pages, page_size), block_size, 0
        self.cache.add_store("plain", 1, 2, torch.float32)
        self.cache.add_store("scaled", 1, 2, torch.float8_e4m3fn)
        self.cache.add_store("pooled", 1, 2, torch.float32, block_size=block_size)
        self.lists = {self.cache.add(): []}
        self.gone = Counter()  # the tokens of each sequence whose pages were given back
        self.static = self.cache.static_rows(300, 300)

    def pick_length(self, data, sequence):
        return data.draw(st.just(0) | st.integers(self.gone[sequence], len(self.lists[sequence])))

    def pick(self, data):
        return data.draw(st.sampled_from(sorted(self.lists)))

    @rule()
    def add(self):
        self.lists[self.cache.add()] = []

    @rule(data=st.data(), static=st.booleans())
    def extend(self, data, static):
        sequences = data.draw(st.lists(st.sampled_from(sorted(self.lists)), unique=True, min_size=1))
        counts = [data.draw(st.integers(0, 9)) for _ in sequences]
        free, needed = self.cache.free_pages, self.cache.pages_needed(sequences, counts)
        if needed > free:
            with pytest.raises(MemoryError, match=f"need {needed}, and {free} of"):
                self.cache.extend(sequences, counts)
            assert self.cache.free_pages == free
            return
        rows = self.cache.extend(sequences, counts, out=self.static if static else None)
        assert self.cache.free_pages == free - needed
        assert_same_rows(rows, self.cache.rows(sequences, counts))
        values = torch.arange(self.tokens, self.tokens + sum(counts)).float()
        padded = torch.nn.functional.pad(values, (0, len(rows.ends) - len(values)), value=torch.nan)
        self.tokens += sum(counts)
        for name in ("plain", "scaled"):
            keysift.append(self.cache[name], padded[:, None, None].repeat(1, 1, 2), rows)
        keysift.pool_keys(self.cache["plain"], rows, block_size=self.block_size, out=self.cache["pooled"])
        for sequence, part in zip(sequences, values.split(counts), strict=True):
            self.lists[sequence] += part.tolist()

    @rule(data=st.data(), whole=st.booleans())
    def fork(self, data, whole):
        source, free = self.pick(data), self.cache.free_pages
        length = None if whole else self.pick_length(data, source)
        fork = self.cache.fork(source, length)
        self.lists[fork], self.gone[fork] = self.lists[source][:length], self.gone[source] * (length != 0)
        assert self.cache.free_pages == free

    @rule(data=st.data())
    def truncate(self, data):
        sequence = self.pick(data)
        length = self.pick_length(data, sequence)
        self.cache.truncate(sequence, length)
        del self.lists[sequence][length:]
        self.gone[sequence] *= length != 0

    @rule(data=st.data())
    def free_before(self, data):
        sequence = self.pick(data)
        position = data.draw(st.integers(0, len(self.lists[sequence])))
        self.cache.free_before(sequence, position)
        self.gone[sequence] = max(self.gone[sequence], position - position % self.cache.page_size)

    @precondition(lambda self: len(self.lists) > 1)
    @rule(data=st.data())
    def free(self, data):
        sequence = self.pick(data)
        self.cache.free(sequence)
        del self.lists[sequence]

    @rule(pages=st.integers(0, 4))
    def grow(self, pages):
        self.cache.grow(pages)

    @invariant()
    def holds_the_lists(self):
        for sequence, values in self.lists.items():
            gone, size = self.gone[sequence], self.block_size
            assert stored(self.cache, "plain", sequence) == values[gone:]
            assert stored(self.cache, "scaled", sequence) == pytest.approx(values[gone:])
            means = [sum(x) / size for x in zip(*[iter(values)] * size, strict=False)]
            pooled = stored(self.cache, "pooled", sequence, size)
            straddles = gone % size > 0  # such a block's mean depends on when its first pages went
            assert pooled[straddles:] == means[gone // size + straddles :]

    @invariant()
    def loses_no_page(self):
        table = self.cache.rows(list(self.lists), 0).page_table
        assert len(table[table >= 0].unique()) + self.cache.free_pages == self.cache.num_pages
        held = [-((self.gone[sequence] - len(x)) // self.cache.page_size) for sequence, x in self.lists.items()]
        assert (table >= 0).sum(1).tolist() == held


TestAgainstLists = Machine.TestCase
TestAgainstLists.settings = settings(max_examples=50, stateful_step_count=30)


def test_forks_copy_only_the_page_that_they_write():
    cache = PagedCache(5, 4)
    first = cache.add()
    cache.extend([first], 10)
    sequences = [first, cache.fork(first), cache.fork(first)]
    table = cache.extend(sequences).page_table  # two copies; the third keeps the page
    assert cache.free_pages == 0
    assert (table[:, :2] == table[0, :2]).all()
    assert len(table[:, 2].unique()) == 3


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8, torch.float8_e4m3fn])
def test_a_fork_attends_to_its_prefix_and_its_own_tokens(device, dtype):
    cache = PagedCache(3, 16, device=device)
    cache.add_store("kv", 1, 64, dtype)
    x, first = torch.randn(23, 1, 64, device=device), cache.add()
    keysift.append(cache["kv"], x[:21], cache.extend([first], 21))
    second = cache.fork(first)
    cache.grow(1)
    rows = cache.extend([second, first])
    keysift.append(cache["kv"], x[21:], rows)
    keysift.check(rows, cache["kv"])
    # A query of zeros takes the mean.
    out = keysift.paged_attention(torch.zeros(2, 4, 64, device=device), KVCache(cache["kv"]), rows)
    values = keysift.quantize(x, dtype).dequantize()
    torch.testing.assert_close(out[:, :1], (values[:21].sum(0) + values[21:]) / 22, atol=1e-3, rtol=0)


@every_state
def test_a_cache_filled_under_any_defaults_continues_outside_them(state):
    x = torch.full((3, 1, 2), 127.0)
    with state():
        cache = PagedCache(1, 4)
        cache.add_store("k", 1, 2, torch.int8)
        cache.grow(2)
        fixed = cache.static_rows(1, 4)
        sequence = cache.add()
        keysift.append(cache["k"], x, cache.extend([sequence], 3))
        inside = cache.fork(sequence)
        keysift.append(cache["k"], x[:1] * 2, cache.extend([inside], out=fixed))
    outside = cache.fork(sequence)
    keysift.append(cache["k"], -x[:1], cache.extend([outside], out=fixed))
    assert [stored(cache, "k", fork) for fork in (inside, outside)] == [[127, 127, 127, 254], [127, 127, 127, -127]]


class Memory(TorchDispatchMode):
    """Counts the bytes of live tensors. Allocations fail past `room` bytes, and from the `fails_at`-th on."""

    def __init__(self, room=torch.inf, fails_at=torch.inf):
        super().__init__()
        self.room, self.fails_at, self.allocations, self.live = room, fails_at, 0, weakref.WeakSet()

    @property
    def used(self):
        return sum(storage.nbytes() for storage in self.live)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        # Tensors from numpy stand for the copies that a GPU would get.
        if function is torch.ops.aten.lift_fresh.default or not (function.is_view or function._schema.is_mutable):
            for tensor in result if isinstance(result, tuple) else [result]:
                self.allocations += 1
                if self.allocations > self.fails_at or self.used + tensor.nbytes > self.room:
                    raise torch.OutOfMemoryError
                self.live.add(tensor.untyped_storage())
        return result


def forked_cache():
    """Sequences 0 and 1 share their tokens, in three stores of 128, 64 and 128 bytes."""
    cache = PagedCache(4, 4)
    rows = cache.extend([cache.add()], 6)
    for name, dtype in enumerate([torch.float32, torch.int8, torch.float32]):
        keysift.append(cache.add_store(name, 1, 2, dtype), torch.arange(12.0).view(6, 1, 2), rows)
    cache.fork(0)
    return cache


def facts(cache):
    tokens = [stored(cache, name, sequence) for name in range(3) for sequence in range(2)]
    return repr(cache), cache.nbytes, cache.rows([0, 1], 0).page_table.tolist(), cache.pages_needed([0, 1]), tokens


@pytest.mark.parametrize(
    "call",
    [
        lambda cache: cache.grow(3),
        lambda cache: cache.extend([1, 0], [1, 5]),
        lambda cache: cache.add_store("more", 1, 2, torch.int8),
    ],
    ids=["grow", "extend", "add_store"],
)
def test_running_out_of_memory_at_any_point_changes_nothing(call):
    expected = forked_cache()
    before = facts(expected)
    with Memory() as counted:
        call(expected)
    assert counted.allocations >= 4
    for fails_at in range(counted.allocations):
        cache = forked_cache()
        with pytest.raises(torch.OutOfMemoryError), Memory(fails_at=fails_at):
            call(cache)
        assert facts(cache) == before
        call(cache)
        assert facts(cache) == facts(expected)


def test_grow_needs_room_for_one_old_store_and_gives_it_all_back_if_it_fails():
    with Memory() as memory:
        cache = forked_cache()
        enough = 2 * 320 + 128
        for memory.room in range(320, enough, 16):
            with pytest.raises(torch.OutOfMemoryError):
                cache.grow(4)
            assert memory.used == cache.nbytes == 320
        memory.room = enough
        cache.grow(4)
        assert memory.used == cache.nbytes == 640


def test_a_store_that_was_looked_up_before_a_failed_grow_is_still_the_caches():
    cache = forked_cache()
    held = [cache[0].data, cache[1]]
    with pytest.raises(torch.OutOfMemoryError), Memory(fails_at=3):
        cache.grow(4)
    rows = cache.extend([0])
    for name, store in enumerate(held):
        keysift.append(store, torch.full((1, 1, 2), 127.0), rows)
        assert stored(cache, name, 0)[-1] == 127


@pytest.mark.large
def test_a_graph_over_static_rows_gives_the_results_of_plain_calls(device):
    cache = PagedCache(40, 16, device=device)
    kv = KVCache(cache.add_store("kv", 1, 64, torch.float16))
    fixed, x = cache.static_rows(4, 300), torch.zeros(4, 1, 64, dtype=torch.float16, device=device)
    out = torch.zeros_like(x)

    def attend(q, rows, out=None):
        indices = keysift.select(q, kv.k, rows, 8, relu=False, batch_invariant=True)
        return keysift.sparse_attention(q, kv, rows, indices, batch_invariant=True, out=out)

    def step():
        keysift.append(kv.k, x, fixed)
        attend(x, fixed, out)

    step()
    if device.type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        step = graph.replay

    short, long = cache.add(), cache.add()
    keysift.append(kv.k, torch.randn(274, 1, 64, device=device), cache.extend([short, long], [20, 254]))
    fork = cache.fork(short)
    # The table widens and narrows, sequences change places, and the rows outnumber them and fall short of the graph's.
    for sequences, counts in [([long], 1), ([short, long], [1, 3]), ([fork, short], [2, 1]), ([long], 1), ([], 1)]:
        rows = cache.extend(sequences, counts)
        count = len(rows.ends)
        keysift.append(kv.k, x.normal_()[:count], rows)
        expected, written = attend(x[:count], rows), kv.k.data.clone()
        keysift.append(kv.k, -x[:count], rows)  # for the step to overwrite
        assert cache.rows(sequences, counts, out=fixed) is fixed
        step()
        assert torch.equal(kv.k.data, written)
        torch.testing.assert_close(out[:count], expected)
        assert not out[count:].any()


@pytest.mark.gpu
def test_refills_that_queue_behind_a_busy_gpu_each_arrive_whole(device):
    cache = PagedCache(600, 1, device=device)
    sequences, fixed = [cache.add(), cache.add()], cache.static_rows(2, 1 << 17)
    seen = torch.zeros(300, 4, dtype=torch.int32, device=device)
    torch.cuda._sleep(1 << 29)
    for step, record in enumerate(seen):
        cache.extend(sequences, out=fixed)
        torch.cat([fixed.ends, fixed.page_table[:, step]], out=record)
    assert seen.tolist() == [[step + 1, step + 1, 2 * step, 2 * step + 1] for step in range(300)]


@pytest.mark.gpu
def test_a_refill_cannot_be_captured(device):
    cache = PagedCache(1, device=device)
    sequence, fixed = cache.add(), cache.static_rows(1, 64)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        fixed.ends.zero_()  # an empty graph warns
        with pytest.raises(RuntimeError, match="before each replay"):
            cache.extend([sequence], out=fixed)
    assert cache.length(sequence) == 0


def test_a_step_that_takes_no_page_copies_no_table():
    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten.copy_.default:
                sizes.append(args[0].numel())
            return function(*args, **kwargs or {})

    cache, sizes = PagedCache(4096), []
    sequences, fixed = [cache.add(), cache.add()], cache.static_rows(2, 1 << 17)
    cache.extend(sequences, 100_000)
    cache.rows(sequences, out=fixed)
    with Copies():
        cache.extend(sequences, out=fixed)
        cache.truncate(sequences[0], 100_000)
        cache.extend(sequences, out=fixed)
    assert sizes == [4, 4]
    assert_same_rows(fixed, cache.rows(sequences))


@pytest.mark.parametrize(
    ("sequences", "counts", "message"),
    [
        ([0], 3, "would have 9 tokens, and its max_length is 8"),
        ([0, 1], [1, 2], "there are 3"),
        ([0, 1, 2], 0, "3 seq"),
    ],
)
def test_rows_that_do_not_fit_change_nothing(sequences, counts, message):
    cache = forked_cache()
    cache.add()
    fixed = cache.rows([1], 2, out=cache.static_rows(2, 8))
    before = facts(cache)
    with pytest.raises(ValueError, match=f"do not fit.*{message}"):
        cache.extend(sequences, counts, out=fixed)
    assert facts(cache) == before
    assert_same_rows(fixed, cache.rows([1], 2))


def test_a_window_needs_only_its_own_pages():
    cache = PagedCache(3, 4)
    cache.add_store("k", 1, 2, torch.float32)
    sequence = cache.add()
    for position in range(50):
        cache.free_before(sequence, max(position - 7, 0))
        keysift.append(cache["k"], torch.full((1, 1, 2), float(position)), cache.extend([sequence]))
    assert stored(cache, "k", sequence) == list(range(40, 50))
    for cut in (cache.truncate, cache.fork):
        with pytest.raises(ValueError, match="length is 39; free_before gave back the sequence's first 40 tokens"):
            cut(sequence, 39)
    cache.free(sequence)
    assert cache.free_pages == 3


def test_stores_take_their_formats():
    cache = PagedCache(10, 16)
    keys = cache.add_store((0, "k"), 2, 128, torch.int8, group=64)
    assert cache[0, "k"] is keys
    assert (keys.data.shape, keys.scale.shape) == ((10, 16, 2, 128), (10, 16, 2, 2))
    assert cache.add_store("blocks", 1, 8, torch.bfloat16, block_size=4).data.shape == (10, 4, 1, 8)
    assert cache.nbytes == 160 * 2 * (128 + 4) + 40 * 16


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda cache: cache.extend([0, 1]), ValueError, "sequence is 1; it must be an id"),
        (lambda cache: cache.extend([0, 0]), ValueError, "twice"),
        (lambda cache: cache.extend(0), TypeError, "must be a list"),
        (lambda cache: cache.extend([0], [1, 2]), ValueError, "counts has 2 entries"),
        (lambda cache: cache.extend([0], -1), ValueError, "count is -1"),
        (lambda cache: cache.extend([0], 1.5), TypeError, "count is a float"),
        (lambda cache: cache.extend([0], 1 << 30), ValueError, "length of a sequence"),
        (lambda cache: cache.extend([0, 1], 1 << 30), ValueError, "sum of counts"),
        (lambda cache: cache.extend([0], 4), MemoryError, "out of pages"),
        (lambda cache: cache.rows([0], 6), ValueError, "count of sequence 0 is 6"),
        (lambda cache: cache.truncate(0, 6), ValueError, "length is 6"),
        (lambda cache: cache.fork(0, 6), ValueError, "length is 6"),
        (lambda cache: cache.free(1), ValueError, "not been freed"),
        (lambda cache: cache.free_before(0, 6), ValueError, "position is 6"),
        (lambda cache: cache.static_rows(0, 8), ValueError, "num_rows is 0"),
        (lambda cache: cache.static_rows(2, 1 << 30), ValueError, "num_rows is 2; it must be from 1 to 1"),
        (lambda cache: cache.static_rows(1, 0), ValueError, "max_length is 0"),
        (lambda cache: cache.extend([0], out=cache.rows([0])), TypeError, "must be rows from static_rows"),
        (lambda cache: cache.extend([0], out=PagedCache(0).static_rows(1, 8)), ValueError, "pages of 64 tokens"),
        (lambda cache: cache.rows([0], device="cpu", out=cache.static_rows(1, 8)), ValueError, "both given"),
        (lambda cache: cache.grow(-1), ValueError, "pages is -1"),
        (lambda cache: cache.add_store("k", 1, 8, torch.int8), ValueError, "already"),
        (lambda cache: cache.add_store("v", 1, 8, torch.int64), TypeError, "dtype"),
        (lambda cache: cache.add_store("v", 1, 8, torch.int8, group=3), ValueError, "group is 3"),
        (lambda cache: cache.add_store("v", 1, 8, torch.int8, block_size=3), ValueError, "block_size is 3"),
    ],
)
def test_a_bad_call_changes_nothing(call, error, message):
    cache = PagedCache(2, 4)
    cache.add_store("k", 1, 8, torch.float16)
    cache.extend([cache.add()], 5)
    cache.free(cache.add())
    before = repr(cache)
    with pytest.raises(error, match=message):
        call(cache)
    assert (repr(cache), cache.length(0)) == (before, 5)
