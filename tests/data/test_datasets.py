import hashlib
import io
import tarfile
import zipfile

import pytest
from pykeen.datasets import get_dataset

from pykeen_itoe_unibi import YAGO310DR, FB15k237Full, GraphFiles, WN18RRFull, clustered_graph, structure

SPLITS = {"train.txt": b"007\tr\tNA\n7\tr\t007\n", "valid.txt": b"7\tr\tNA\n", "test.txt": b"unseen\tr\t7\n"}


def assert_all_triples_kept(dataset):
    assert dataset.training.triples.tolist() == [["007", "r", "NA"], ["7", "r", "007"]]
    assert dataset.validation.triples.tolist() == [["7", "r", "NA"]]
    assert dataset.testing.triples.tolist() == [["unseen", "r", "7"]]
    assert dataset.training.entity_to_id == dataset.testing.entity_to_id


def test_full_benchmarks_keep_unseen_entities(tmp_path):
    wordnet, freebase = WN18RRFull(cache_root=tmp_path), FB15k237Full(cache_root=tmp_path)
    for path in wordnet._get_paths():
        path.write_bytes(SPLITS[path.name])
    with zipfile.ZipFile(freebase.path, "w") as archive:
        for name, content in SPLITS.items():
            archive.writestr(freebase.relative_training_path.with_name(name).as_posix(), content)
    assert_all_triples_kept(wordnet)
    assert_all_triples_kept(freebase)


def test_wn18rr_is_extracted_from_the_downloaded_archive(tmp_path, monkeypatch):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in SPLITS.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    monkeypatch.setattr(WN18RRFull, "_get_bytes", lambda self: io.BytesIO(buffer.getvalue()))
    assert_all_triples_kept(WN18RRFull(cache_root=tmp_path))


def test_yago_is_downloaded_and_its_checksums_are_verified(tmp_path, monkeypatch):
    for name, content in SPLITS.items():
        (tmp_path / name).write_bytes(content)
    monkeypatch.setattr(YAGO310DR, "url", tmp_path.as_uri())
    with pytest.raises(ValueError, match="checksum"):
        YAGO310DR(cache_root=tmp_path / "cache", eager=True)
    blobs = {name: b"blob %d\0%s" % (len(SPLITS[name]), SPLITS[name]) for name in YAGO310DR.checksums}
    monkeypatch.setattr(YAGO310DR, "checksums", {name: hashlib.sha1(x).hexdigest() for name, x in blobs.items()})
    assert_all_triples_kept(YAGO310DR(cache_root=tmp_path / "cache"))


def test_directory_splits_share_ids_are_deduplicated_and_are_not_cached(tmp_path):
    (tmp_path / "train.txt").write_text("old\tr\tcontent\n")
    get_dataset(dataset="GraphFiles", dataset_kwargs={"path": str(tmp_path)})
    for name, content in SPLITS.items():
        (tmp_path / name).write_bytes(content + b"7\tr\t007\n")
    assert_all_triples_kept(get_dataset(dataset="GraphFiles", dataset_kwargs={"path": str(tmp_path)}))


@pytest.mark.parametrize(
    "edges, held_out_count",
    [([(0, 1)], 0), ([(0, i) for i in range(1, 50)], 0), ([(i, i + 1) for i in range(200)] * 2, 40)],
    ids=["one triple", "star", "repeated path"],
)
def test_split_keeps_every_triple_and_trains_on_every_entity(edges, held_out_count, tmp_path):
    (tmp_path / "graph.csv").write_text("".join(f"e{h},r,e{t}\n" for h, t in edges))
    dataset = GraphFiles(tmp_path / "graph.csv")
    triples = [tuple(x) for split in dataset.factory_dict.values() for x in split.triples.tolist()]
    assert sorted(triples) == sorted({(f"e{h}", "r", f"e{t}") for h, t in edges})
    assert len(triples) - dataset.training.num_triples == held_out_count
    assert len(dataset.training.mapped_triples[:, 0::2].unique()) == dataset.num_entities


def test_synthetic_graph_sizes():
    assert [structure(name).training.num_triples for name in ("loop-path", "loop-path-tree")] == [17, 30]
    assert 9500 < sum(split.num_triples for split in clustered_graph(1000, 10_000).factory_dict.values()) <= 10_000
