"""Recognition of the reports and exports that earlier releases wrote to a model directory."""

import re

#: Matches the start of a report that has no ``generator`` meta tag.
LEGACY_REPORT_PATTERN = re.compile(rb'device-width"><title>(ItoE|UniBi): [\d,]+ entities')
#: The arrays that an export can have if its embeddings.json has no ``arrays`` key.
LEGACY_EXPORT_ARRAYS = [
    *("entities", "entity_vectors", "query_vectors", "relation_blocks"),
    *("head_biases", "tail_biases", "curvatures", "novelty_biases", "is_new"),
]
