"""Detection of mirrored (symmetric, inverse or duplicate) relations, and leakage-aware splits."""

import hashlib
import logging

import numpy as np
import pytest
import torch

from pykeen_itoe_unibi import GraphFiles
from pykeen_itoe_unibi.graph import compute_leakage, find_mirrors, split_triples


def sample_pairs(seed, num_pairs=400, num_entities=100):
    """Return distinct random entity pairs, without self-loops and without the reverse of any pair."""
    pairs = np.stack(np.triu_indices(num_entities, 1), 1)
    rng = np.random.default_rng(seed)
    return rng.permuted(rng.permutation(pairs)[:num_pairs], axis=1).tolist()


def to_forward(relation, pairs):
    return [(h, relation, t) for h, t in pairs]


def to_reversed(relation, pairs):
    return [(t, relation, h) for h, t in pairs]


PAIRS, OTHER_PAIRS = sample_pairs(0), sample_pairs(1)
SYMMETRIC = to_forward(0, PAIRS) + to_reversed(0, PAIRS)
INVERSE = to_forward(0, PAIRS) + to_reversed(1, PAIRS)
#: Relation 1 is the inverse of relations 0 and 2, whose mutual overlap is below the threshold.
TRANSITIVE = to_forward(0, PAIRS[:300]) + to_reversed(1, PAIRS[50:350]) + to_forward(2, PAIRS[100:])
#: By test id: the triples, and the expected rows (relation, relation, is_inverse).
DETECTION_CASES = {
    "independent": (to_forward(0, PAIRS) + to_forward(1, OTHER_PAIRS), []),
    "symmetric": (SYMMETRIC, [[0, 0, 1]]),
    "70% symmetric": (to_forward(0, PAIRS) + to_reversed(0, PAIRS[:280]), [[0, 0, 1]]),
    "50% symmetric": (to_forward(0, PAIRS) + to_reversed(0, PAIRS[:200]), []),
    "inverse": (INVERSE, [[0, 1, 1]]),
    "partial inverse": (to_forward(0, PAIRS) + to_reversed(1, PAIRS[:200]), [[0, 1, 1]]),
    "duplicate relation": (to_forward(0, PAIRS) + to_forward(300, PAIRS), [[0, 300, 0]]),
    "small subrelation": (to_forward(0, PAIRS) + to_forward(1, PAIRS[:20]), []),
    "transitive": (TRANSITIVE, [[0, 1, 1], [1, 2, 1]]),
    "support of one": (to_forward(0, PAIRS[:1]) + to_forward(1, PAIRS[:1]), []),
    "support of two": (to_forward(0, PAIRS[:2]) + to_reversed(1, PAIRS[:2]), [[0, 1, 1]]),
    "low support, partial overlap": (to_forward(0, PAIRS[:4]) + to_reversed(1, PAIRS[:3]), []),
    "duplicate triples": (to_forward(0, PAIRS) * 2 + to_reversed(0, PAIRS[:100]) * 9, []),
    "self-loops": ([(i, 0, i) for i in range(50)], []),
    "dense": (np.argwhere(np.random.default_rng(0).random((40, 3, 40)) < 0.85).tolist(), []),
}


@pytest.mark.parametrize(("triples", "expected"), DETECTION_CASES.values(), ids=list(DETECTION_CASES))
def test_mirror_detection(triples, expected):
    assert find_mirrors([torch.tensor(triples)]).pairs.tolist() == expected


def test_group_keys_are_equal_exactly_for_mirrored_triples():
    symmetric = to_forward(3, OTHER_PAIRS) + to_reversed(3, OTHER_PAIRS)
    mirrors = find_mirrors([torch.tensor(TRANSITIVE + symmetric + to_forward(4, sample_pairs(2)))])
    triples = torch.cartesian_prod(torch.arange(95, 100), torch.arange(5), torch.arange(95, 100))
    canonical_triples = [
        [(h, 0, t), (t, 0, h), (h, 0, t), (min(h, t), 3, max(h, t)), (h, 4, t)][r] for h, r, t in triples.tolist()
    ]
    keys = mirrors.compute_group_keys(triples).tolist()
    assert len(set(keys)) == len(set(canonical_triples)) == len(set(zip(keys, canonical_triples, strict=True)))


@pytest.mark.parametrize(
    "triples",
    [
        SYMMETRIC,
        INVERSE,
        TRANSITIVE,
        [*to_forward(2 * i, PAIRS[4 * i :][:4]) + to_reversed(2 * i + 1, PAIRS[4 * i :][:4]) for i in range(100)],
    ],
    ids=["symmetric", "inverse", "transitive", "small relations"],
)
def test_mirrored_triples_are_assigned_to_same_split(triples):
    splits = [x.tolist() for x in split_triples(torch.tensor(triples), 2, 100)]
    assert sorted(tuple(x) for split in splits for x in split) == sorted(triples)
    assert sum(len({frozenset((h, t)) for h, _, t in split}) for split in splits) == len(PAIRS)
    assert all(0 <= len(split) - len(triples) // 10 <= 2 for split in splits[1:])
    assert {r for _, r, _ in splits[0]} == {r for _, r, _ in triples}
    assert {e for x in splits[0] for e in x[::2]} == {e for pair in PAIRS for e in pair}


def test_split_without_mirrors_matches_recorded_digest():
    triples = torch.tensor([(i % 97, i % 3, i * i % 89) for i in range(1001)])
    text = str([x.tolist() for x in split_triples(triples, 2, 97)])
    assert hashlib.sha1(text.encode()).hexdigest()[:12] == "f95107ec6ca5"


def test_leakage_of_user_splits_is_logged(tmp_path, caplog):
    training = to_forward(0, PAIRS[:390]) + to_reversed(1, PAIRS[30:390]) + to_forward(2, OTHER_PAIRS)
    leaked = to_reversed(1, PAIRS[:30])
    test = leaked + to_forward(0, PAIRS[390:]) + to_reversed(1, PAIRS[390:]) + to_reversed(2, OTHER_PAIRS[:50])
    assert compute_leakage(torch.tensor(training), torch.tensor(test)) == 0.3
    for name, triples in (("train", training), ("test", test)):
        (tmp_path / f"{name}.tsv").write_text("".join(f"e{h}\tr{r}\te{t}\n" for h, r, t in triples))
    logger = logging.getLogger("pykeen_itoe_unibi.data.graphs")
    logger.addHandler(caplog.handler)  # an earlier CLI test may have disabled propagation to the root logger
    with caplog.at_level(logging.INFO, logger.name):
        dataset = GraphFiles(tmp_path)
    logger.removeHandler(caplog.handler)
    assert "30.0% of the test triples" in caplog.text
    assert compute_leakage(dataset.training.mapped_triples, dataset.validation.mapped_triples) == 0
