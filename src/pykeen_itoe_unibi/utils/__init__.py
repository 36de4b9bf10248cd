"""Argument checks, tensor operations, devices, ``torch.distributed`` and atomic writes."""

lazy from .checks import require_choice, require_count, require_finite, require_positive, require_within
lazy from .cuda_graphs import capture_cuda_graph, copy_tensors
lazy from .devices import get_memory_limit, resolve_device, retain_freed_memory
lazy from .files import FORMAT_VERSION, read_tree, write_atomically, write_json, write_text, write_tree
lazy from .indexing import HashIndex, compute_paired_products, expand_ranges, hash_keys, split_by_cost, take
lazy from .kernels import compute_inner_products, dot, find_row_top_k, grouped_matmul, normalize, put_rows, squared_norm
