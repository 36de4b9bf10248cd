import pytest
import torch

from pykeen_itoe_unibi.utils.kernels import grouped_matmul


@pytest.mark.parametrize(("num_rows", "num_matrices"), [(0, 3), (1, 4), (9, 1), (5, 20), (40, 7), (300, 7)])
def test_each_implementation_matches_the_dense_product(num_rows, num_matrices):
    generator = torch.Generator().manual_seed(num_rows)
    rows, matrices, upstream = (
        torch.randn(shape, dtype=torch.float64, generator=generator, requires_grad=True)
        for shape in ((num_rows, 6), (num_matrices, 6, 5), (num_rows, 5))
    )
    index = torch.randint(max(num_matrices - 1, 1), (num_rows,), generator=generator)  # the last matrix is unused
    actual, expected = grouped_matmul(rows, matrices, index), torch.einsum("na,nab->nb", rows, matrices[index])
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x, (rows, matrices), upstream) for x in (actual, expected)))
