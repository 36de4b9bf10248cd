"""The hash index and the gather operations on which graph lookups are built."""

import pytest
import torch

from pykeen_itoe_unibi.utils.indexing import HashIndex, compute_paired_products


@pytest.mark.parametrize("num_keys", [0, 1, 5000])
def test_hash_index_matches_set_membership(num_keys):
    generator = torch.Generator().manual_seed(num_keys)
    keys, queries = (torch.randint(20_000, (n,), generator=generator) * 7**15 for n in (num_keys, 9000))
    query_indices, key_indices = HashIndex(keys.unique()).find(queries)
    assert query_indices.equal(torch.isin(queries, keys).nonzero().flatten())
    assert keys.unique()[key_indices].equal(queries[query_indices])


def test_paired_products_match_gathered_inner_products():
    left, right, i, j = torch.randn(5, 7), torch.randn(9, 7), torch.randint(5, (40,)), torch.randint(9, (40,))
    torch.testing.assert_close(compute_paired_products(left, right, i, j), (left[i] * right[j]).sum(1))
