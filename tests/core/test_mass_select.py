import pytest
import torch

import keysift
import oracles
from core.cases import large
from poison import assert_same_bits
from scenes import BF16, F16, F32, FP8, PACKED, SINGLE, Scene, causal, decode, mixed_batch, normal


def stored(scene, heads, dim, form, layout="nhd"):
    """`form` is one of `FORMATS`, or the bits of a sketch."""
    if isinstance(form, int):
        return scene.sketch(heads, dim, form, layout)
    return scene.store(heads, dim, form, layout=layout)


def assert_selects(scene, heads, key_heads, dim, form, dtype=BF16, k=50, layout="nhd", **options):
    """Every score is close to the oracle's, and the selection is exactly the best of the call's own scores."""
    q, (store, keys) = (
        normal(len(scene.spans), heads, dim, dtype=dtype, device=scene.device),
        stored(scene, key_heads, dim, form, layout),
    )
    expected = oracles.mass(scene, q, keys, **options)
    everything, scores = keysift.mass_select(q, store, scene.rows, scene.length, return_scores=True, **options)
    positions, values = oracles.best(expected, scene.length, oracles.visible(scene))
    oracles.assert_equal(everything, positions)
    # Logits of a few units, from products that keep 8 bits of `q` if it is bfloat16, and otherwise 11.
    torch.testing.assert_close(scores, values, rtol=2**-5 if dtype == BF16 else 2**-7, atol=0)

    columns, best = oracles.best(scores, k, everything >= 0)
    chosen = everything.gather(2, columns.clamp(min=0).long()).masked_fill(columns < 0, -1)
    oracles.assert_equal(keysift.mass_select(q, store, scene.rows, k, return_scores=True, **options), (chosen, best))
    oracles.assert_equal(keysift.mass_select(q, store, scene.rows, k, **options), chosen)


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("heads", "key_heads", "dim", "form", "dtype", "page_size"),
    [
        (8, 2, 128, 2, BF16, 16),
        (3, 1, 80, 2, F32, 32),
        large(7, 1, 64, 2, F16, 64),
        large(4, 4, 96, 2, BF16, 16),
        large(4, 2, 256, 2, BF16, 16),
        (6, 3, 96, 4, F16, 16),
        large(4, 1, 128, 4, FP8, 48),
        (2, 1, 24, 2, F32, PACKED),
        (4, 2, 64, "bf16", BF16, 16),
        (3, 1, 40, "int8/8", F32, 5),
        large(4, 2, 128, "fp8", BF16, 64),
    ],
)
def test_mixed_batch(device, heads, key_heads, dim, form, dtype, page_size):
    scene = Scene(device, mixed_batch(device), page_size, absent=0.15, wild=True)
    assert_selects(scene, heads, key_heads, dim, form, dtype)


@pytest.mark.ragged
def test_a_softmax_spans_the_chunks_of_a_long_row(device):
    scene = Scene(device, [(0, 0, 4500), (1, 2040, 4100), (2, 4097, 4102)], 64, absent=0.1)
    assert_selects(scene, 3, 1, 16, "f32", F32, sink=6 + normal(3, dtype=F32, device=device))


@pytest.mark.ragged
@pytest.mark.parametrize("form", [2, "f16"])
def test_scale_softcap_sink_and_kept_positions(device, form):
    scene = Scene(device, [(0, 0, 300), (1, 250, 270), (2, 0, 3)], 16, absent=0.3)
    sink = 4 + normal(6, dtype=BF16, device=device)
    assert_selects(scene, 6, 2, 64, form, F16, 30, scale=0.2, softcap=3.0, sink=sink, keep_first=4, keep_last=17)


@pytest.mark.large
@pytest.mark.parametrize("form", [2, "bf16"])
def test_a_rows_bits_depend_on_no_other_row_nor_on_the_scratch(device, form):
    scene = Scene(device, causal((3, 4100), (1, 9), (20, 2500)), 16)
    q, (store, _) = normal(24, 8, 64, dtype=BF16, device=device), stored(scene, 2, 64, form)

    def select(part, **options):
        rows = scene.with_spans(scene.spans[part]).rows
        return keysift.mass_select(q[part], store, rows, 99, return_scores=True, batch_invariant=True, **options)

    whole = select(slice(None))
    assert_same_bits(select(slice(None), max_scratch_bytes=1 << 20), whole)
    scene.rows.max_length = 2500
    assert_same_bits(select(slice(22, 23)), [x[22:23] for x in whole])


@pytest.mark.parametrize("form", [2, "bf16"])
def test_rows_that_see_nothing(device, form):
    scene = Scene(device, decode(40, 0), 16, max_length=0)
    q, (store, _) = normal(2, 2, 64, dtype=BF16, device=device), stored(scene, 1, 64, form)
    assert keysift.mass_select(q, store, scene.rows, 3).eq(-1).all()
    assert keysift.mass_select(
        q[:0], store, keysift.Rows(scene.rows.ends[:0], page_table=scene.rows.page_table[:0]), 3
    ).shape == (0, 1, 3)


@pytest.mark.parametrize("form", [2, "bf16"])
def test_nan_in_a_query_or_a_key_still_gives_distinct_visible_positions(device, form):
    scene = Scene(device, decode(90, 90), 16)
    q, (store, _) = normal(2, 2, 64, dtype=BF16, device=device), stored(scene, 1, 64, form)
    q[0, 1, 3] = (store.scale if form == 2 else store.data)[scene.address(scene.slots[1, 5])] = torch.nan
    indices = keysift.mass_select(q, store, scene.rows, 20, keep_last=1)
    assert indices.diff().gt(0).all()
    assert (indices[..., 0] >= 0).all()
    assert (indices[..., -1] == 89).all()


def test_one_heads_strong_match_is_found_through_a_sketch(device):
    scene = Scene(device, decode(1500), SINGLE)
    keys, q = normal(1500, 1, 128, dtype=BF16, device=device), normal(1, 4, 128, dtype=BF16, device=device)
    keys[777, 0] = q[0, 2] - q[0, :2].sum(0) / 2 - q[0, 3] / 2  # the sum of its logits is negative
    assert keysift.mass_select(q, keysift.sketch(keys), scene.rows, 1).item() == 777


@pytest.mark.gpu
@pytest.mark.parametrize("form", [2, "bf16"])
@pytest.mark.parametrize("spans", [decode(131_072), causal((4, 70_001), (4, 5), (4, 3000))], ids=["long", "drafts"])
def test_real_sizes(device, spans, form):
    assert_selects(Scene(device, spans, 64), 32, 8, 128, form, k=3072, keep_first=4, keep_last=64)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": 0.0}, "scale is 0.0; it must be positive"),
        ({"softcap": -1.0}, "softcap is -1.0"),
        ({"sink": torch.ones(3)}, r"sink has shape \[3\]; it must be \[2\]"),
        ({"keep_first": 3, "keep_last": 2}, "it must fit in k"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        keysift.mass_select(torch.ones(1, 2, 8), torch.ones(9, 1, 8), keysift.Rows(torch.tensor([9])), 4, **options)
