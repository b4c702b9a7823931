"""Reads a linear run with TensorBoard and scikit-learn: read_with_peers.py RUN_DIR TEST_CSV

The table's first column names the site, its last has the labels, and the rest are numbers.
"""

import csv
import json
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file
from scipy.special import expit
from sklearn import metrics
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def main() -> None:
    run, table = Path(sys.argv[1]), Path(sys.argv[2])
    inputs = json.loads((run / "inputs.json").read_text())
    rows = list(csv.reader(table.read_text().splitlines()))[1:]
    features = np.array([row[1:-1] for row in rows], float)
    scaled = (features - inputs["scaling"]["mean"]) / inputs["scaling"]["deviation"]
    model = load_file(run / "model.safetensors")
    logits = scaled @ model["fc1.weight"].T + model["fc1.bias"]
    labels = [inputs["classes"].index(row[-1]) for row in rows]
    events = EventAccumulator(str(run)).Reload()
    result = {
        "auc": metrics.roc_auc_score(labels, expit(logits[:, 1] - logits[:, 0])),
        "balanced_accuracy": metrics.balanced_accuracy_score(labels, logits.argmax(1)),
        "confusion": metrics.confusion_matrix(labels, logits.argmax(1)).tolist(),
        "curves": {
            tag: [[event.step, event.value] for event in events.Scalars(tag)]
            for tag in events.Tags()["scalars"]
        },
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
