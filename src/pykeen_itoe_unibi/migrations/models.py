"""Migrations of stored models and of pickled models to format 3."""

from collections.abc import Mapping
from typing import Any

from ..graph import Vocabulary
from ..utils.pickles import extract_weights

_PUBLIC_MODULE = "pykeen_itoe_unibi.public"
_RENAMED_KEYS = {
    "likeness": "similarity",
    "source_walks": "rule_walks",
    "counted_walks": "max_mined_walks",
    "counted_trials": "max_mined_trials",
    "like_answers": "max_compared_answers",
    "like_work": "max_similarity_cost",
}


def migrate_model(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the contents of a model file of any format."""
    if "state" not in stored:
        return {**stored, "module": _PUBLIC_MODULE, "arguments": {}, "state": _migrate_inference_state(stored)}
    # A pickle of format 1 names the module that defined the class at that time.
    return {**stored, "module": _PUBLIC_MODULE} if stored["module"].startswith("pykeen_itoe_unibi.") else dict(stored)


def migrate_pickle_state(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Convert the pickled attributes of a model of any format. Their objects may be placeholders."""
    if "_settings" in state:
        return state
    modules = {name: module for name, module in state["_modules"].items() if name != "novelty"}
    obsolete = "settings", "knowledge", "graph", "held_out", "calibration", "novelty", "vectors"
    return {name: value for name, value in state.items() if name not in obsolete} | {
        "_settings": {"evidence": False, "thorough_evidence": False} | state["settings"],
        "_modules": modules | {"interaction": extract_weights(modules["interaction"])},
        "arguments": {},
        "state": _migrate_inference_state(state.get("knowledge") or _extract_format_1_graph(state)),
        "vectors": next(iter(state.get("vectors", {}).values()), None),
    }


def _extract_format_1_graph(state: Mapping[str, Any]) -> dict[str, Any]:
    """A pickle of format 1 holds the triples factory itself."""
    factory, held_out = vars(state["graph"]), state["held_out"]
    sizes = state["num_entities"], state["num_relations"] // (1 + state["use_inverse_triples"])
    entities, relations = (
        Vocabulary(kind, size, getattr(factory.get(f"{kind}_labeling"), "label_to_id", None)).to_tensor()
        for kind, size in zip(("entity", "relation"), sizes, strict=True)
    )
    triples = factory.get("mapped_triples", held_out[:0])
    return {"entities": entities, "relations": relations, "triples": triples, "held_out": held_out}


def _migrate_inference_state(stored: Mapping[str, Any]) -> dict[str, Any]:
    state = {name: stored[name] for name in ("entities", "relations", "triples", "held_out")}
    state |= {"validation": stored.get("validation", stored["held_out"]), "reranker": None, "calibrator": None}
    # The probabilities of format 1 had another meaning, so they are fitted again on its held-out triples.
    state["needs_calibration"] = "validation" not in stored and len(stored["held_out"]) > 0
    if old := stored.get("evidence"):
        features = {"scores": {}, "counts": {"basis": old["profile_basis"]}, "paths": old["rules"]}
        features["likeness"] = {"basis": old["likeness_basis"]}
        state["calibrator"] = {"coefficients": old["corrections"]}
        state["reranker"] = {"orders_answers": old["reranks"], "networks": old["networks"]} | {
            "budget": {_RENAMED_KEYS.get(name, name): value for name, value in old["budget"].items()},
            "features": {_RENAMED_KEYS.get(name, name): features[name] for name in old["groups"]},
            "relation_biases": old["levels"],
        }
    return state
