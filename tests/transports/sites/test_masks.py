"""The arithmetic and the cryptography of a secure sum, without any run."""

import itertools
from fractions import Fraction
from unittest import mock

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.utils import encode_dss_signature
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from hypothesis import given, settings
from hypothesis import strategies as st

from fedkeel.aggregation import fixed_point
from fedkeel.aggregation.fixed_point import FIVE_WORDS, MOST_SUMMANDS, ONE_WORD
from fedkeel.transports.sites import signatures
from fedkeel.transports.sites.secure import primitives
from fedkeel.transports.sites.secure.masks import Masks, unmasked

hexed = bytes.fromhex


def test_x25519_as_in_rfc_7748():
    alice = hexed("77076d0a7318a57d3c16c17251b26645df4c2f87ebc0992ab177fba51db92c2a")
    bob = hexed("de9edb7d7b7dc1b4d35b61c2ece435373f8343c85b78674dadfc7e146f882b4f")
    shared = primitives.shared_secret(X25519PrivateKey.from_private_bytes(alice), bob)
    assert shared.hex() == "4a5d9d5ba4ce2de1728e3bf480350f25e07e21c947d19e3376f09b3c1e161742"
    with pytest.raises(ValueError):
        primitives.shared_secret(X25519PrivateKey.generate(), bytes(32))


def test_hkdf_as_in_rfc_5869():
    key = primitives.derived_key(b"\x0b" * 22, b"")
    assert key.hex() == "8da4e775a563c18f715f802a063c5a31b8a11f5c5ee1879ec3454e5f3c738d2d"


def test_aes_in_counter_mode_as_in_nist_sp_800_38a():
    key = hexed("603deb1015ca71be2b73aef0857d77811f352c073b6108d72d9810a30914dff4")
    blocks = primitives.stream(key, 4, bytes(range(0xF0, 0x100))).tobytes()
    assert blocks.hex() == "0bdf7df1591716335e9a8b15c860c5025a6e699d536119065433863c8f657b94"


def test_aes_gcm_as_in_case_14_of_its_specification():
    sealed = primitives.encrypted(bytes(32), bytes(16))
    assert sealed.hex() == "cea7403d4d606b6e074ec5d3baf39d18d0d1c8a799996bf0265b98b5d48ab919"
    assert primitives.decrypted(bytes(32), sealed) == bytes(16)
    assert primitives.decrypted(b"\1" * 32, sealed) is None


def test_ecdsa_as_in_rfc_6979():
    secret = 0x6B9D3DAD2E1B8C1C05B19875B6659F4DE23C3B667BF297BA9AA47740787137D896D5724E4C70A825F872C9EA60D2EDF5
    r = 0x94EDBB92A5ECB8AAD4736E56C691916B3F88140666CE9FA73D64C4EA95AD133C81A648152E44ACF96E36DD1E80FABE46
    s = 0x99EF4AEB15F178CEA1FE40DB2603138F130E740A19624526203B6351D0A3A94FA329C145786E679E7B82C71A38628AC8
    key = ec.derive_private_key(secret, ec.SECP384R1()).public_key()
    with mock.patch.object(signatures, "_with_purpose", lambda purpose, message: message):
        assert signatures.is_signed(key, "", b"sample", encode_dss_signature(r, s))
        assert not signatures.is_signed(key, "", b"test", encode_dss_signature(r, s))


def cohort_of(size, with_self_masks, labels=None):
    names = list("fedcba"[:size])
    rng = np.random.default_rng(size)
    secrets = {frozenset(pair): rng.bytes(32) for pair in itertools.combinations(names, 2)}
    words = {name: rng.integers(-(2**62), 2**62, 9).view(np.uint64) for name in names}
    shared = {name: {other: secrets[frozenset((name, other))] for other in names if other != name} for name in names}
    masks = {name: Masks(name, shared[name], (labels or {}).get(name, "label"), with_self_masks) for name in names}
    return words, masks


def integer_sum(words, names):
    return [sum(int(words[name][i]) for name in names) % 2**64 for i in range(9)]


def masked_sum(words, masks, names):
    return np.sum([masks[name].added_to(words[name]) for name in names], 0)


@pytest.mark.parametrize("size", [3, 4, 5, 6])
def test_masks_cancel_only_in_the_sum_of_all(size):
    words, masks = cohort_of(size, with_self_masks=False)
    for count in range(1, size + 1):
        for names in itertools.combinations(words, count):
            agrees = masked_sum(words, masks, names) == np.array(integer_sum(words, names), np.uint64)
            assert agrees.all() if count == size else not agrees.any()


@pytest.mark.parametrize("size", [3, 4, 5, 6])
def test_every_set_of_absent_sites(size):
    for count in range(3, size + 1):
        for names in itertools.combinations("fedcba"[:size], count):
            words, masks = cohort_of(size, with_self_masks=True)
            disclosures = {name: masks[name].disclosure(names) for name in names}
            assert unmasked(masked_sum(words, masks, names), words, disclosures).tolist() == integer_sum(words, names)


def test_a_late_reply_stays_hidden_although_all_its_round_keys_were_disclosed():
    words, masks = cohort_of(4, with_self_masks=True)
    late, *others = words
    without_pairs = Masks(late, masks[late]._shared, "label", False).added_to(np.zeros(9, np.uint64))
    assert not (masks[late].added_to(words[late]) - without_pairs == words[late]).any()
    assert len(masks[others[0]].disclosure(others).ciphertext) == 32 + 32 + 16


def test_nothing_is_disclosed_to_a_coordinator_that_tells_sites_different_lists():
    words, masks = cohort_of(5, with_self_masks=True)
    told = {"f": "fed", "e": "edc", "d": "edc"}
    disclosures = {name: masks[name].disclosure(list(names)) for name, names in told.items()}
    with pytest.raises(ValueError, match="cannot be read"):
        unmasked(masked_sum(words, masks, told), words, disclosures)


def test_masks_do_not_cancel_if_one_site_saw_another_message():
    words, masks = cohort_of(3, with_self_masks=False, labels={"d": "another model"})
    assert not (masked_sum(words, masks, words) == np.array(integer_sum(words, words), np.uint64)).any()


def summed(encoding, values, weights):
    values, weights = (torch.tensor(each, dtype=torch.float64) for each in (values, weights))
    words = fixed_point.encode({"x": (encoding, values, weights)}, torch.ones(len(values), dtype=torch.bool))
    sums, unusable = fixed_point.decode({name: rows.sum(0) for name, rows in words.items()})
    return float(sums.x), unusable


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.floats(-4e6, 4e6), min_size=1, max_size=8))
def test_a_mean_in_one_word_is_off_by_half_a_unit_for_each_client_at_most(values):
    found, unusable = summed(ONE_WORD, values, [1 / 8] * len(values))
    exact = sum(map(Fraction, values)) / 8
    assert abs(Fraction(found) - exact) <= len(values) * Fraction(1, 2**41) + abs(exact) / 2**52
    assert not unusable


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1, max_size=8))
def test_five_words_hold_any_sum_of_float32(values):
    found, unusable = summed(FIVE_WORDS, values, [1.0] * len(values))
    exact = sum(map(Fraction, values))
    assert abs(Fraction(found) - exact) <= len(values) * Fraction(1, 2**71) + abs(exact) / 2**50
    assert not unusable


@pytest.mark.parametrize("encoding", [ONE_WORD, FIVE_WORDS])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_most_clients_with_the_largest_numbers_do_not_wrap(encoding, sign):
    largest = sign * np.nextafter(encoding.limit, 0)
    weight = 1 / MOST_SUMMANDS if encoding is ONE_WORD else 1.0
    words = encoding.encode(torch.tensor(largest * weight, dtype=torch.float64))
    assert float(encoding.decode(words * MOST_SUMMANDS)) == pytest.approx(largest * weight * MOST_SUMMANDS, rel=1e-12)


@pytest.mark.parametrize("bad", [2.0**22, -1e30, np.inf, np.nan])
def test_a_number_out_of_range_is_counted_and_never_clipped(bad):
    assert summed(ONE_WORD, [1.0, bad, 3.0], [0.25, 1e-9, 0.5]) == (1.75, 1)
