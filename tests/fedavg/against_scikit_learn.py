"""Compares `fedavg --model linear` with scikit-learn's logistic regression on one table.

Usage: against_scikit_learn.py NODERUN FILE LABEL [POSITIVE]

noderun gets the table's cells as they are: first in one file, then cut into four sites that differ
in their column order, gaps and categories. Two classes are scored by AUC, and more by accuracy.
"""

import io
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, roc_auc_score
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

SITES = 4
GAPS = ["", "NA", "?"]


def prepared(cells: pd.DataFrame) -> pd.DataFrame:
    """What an analyst would give scikit-learn: no row numbers or names, and dates as numbers."""
    table = pd.read_csv(io.StringIO(cells.to_csv(index=False)), na_values=GAPS)
    table = table.drop(columns="Unnamed: 0", errors="ignore").set_index(cells.index)
    for name in table.select_dtypes(exclude=["number", "bool"]):
        values = table[name].dropna()
        if values.str.fullmatch(r"\d{4}[-/]\d\d[-/]\d\d").all():
            table[name] = (pd.to_datetime(table[name]) - pd.Timestamp(0)).dt.days
        elif values.nunique() > len(values) / 2:
            del table[name]
    return table


def score(truth: pd.Series, classes: list[str], probabilities: np.ndarray) -> float:
    if len(classes) == 2:
        return roc_auc_score(truth == classes[1], probabilities[:, 1])
    return accuracy_score(truth, np.array(classes)[probabilities.argmax(1)])


def reference(table: pd.DataFrame, truth: pd.Series, train: pd.Index, test: pd.Index) -> float:
    numbers = list(table.select_dtypes("number"))
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), numbers),
        remainder=OneHotEncoder(handle_unknown="ignore"),
    )
    model = make_pipeline(columns, LogisticRegression(max_iter=1000))
    model.fit(table.loc[train], truth[train])
    return score(truth[test], list(model.classes_), model.predict_proba(table.loc[test]))


def write_sites(parts: dict[str, pd.DataFrame], table: pd.DataFrame, folder: Path) -> None:
    random = np.random.default_rng(0)
    text = list(table.select_dtypes(exclude="number"))[0]
    absent = table[text].value_counts().index[-1]
    for stem, rows in parts.items():
        home = random.integers(SITES, size=len(rows))
        home[(home == 0) & (table.loc[rows.index, text] == absent).to_numpy()] = 1
        for site in range(SITES):
            own = rows[home == site].drop(columns="", errors="ignore")
            if stem == "site":
                gappy = table.columns[site % table.shape[1]]
                own.loc[random.random(len(own)) < 0.1, gappy] = GAPS[site % len(GAPS)]
            own[random.permutation(own.columns)].to_csv(folder / f"{stem}{site}.csv", index=False)


def main() -> None:
    noderun, file, label, *positive = sys.argv[1:]
    cells = pd.read_csv(file, dtype=str, keep_default_na=False).rename(columns={"Unnamed: 0": ""})
    cells = cells[~cells[label].isin(GAPS)]
    truth, table = cells[label], prepared(cells.drop(columns=label))
    if positive:
        truth = truth.isin(positive[0].split(",")).map({False: "negative", True: "positive"})
    train, test = train_test_split(cells.index, test_size=0.25, stratify=truth, random_state=0)
    metric = "auc" if truth.nunique() == 2 else "accuracy"

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def run(*words: str) -> str:
            done = subprocess.run([noderun, *words], cwd=folder, stdout=subprocess.PIPE, check=True)
            return done.stdout.decode()

        def fedavg(launch: str, data: str) -> dict:
            options = ["--model", "linear", "--json", "--label", label]
            options += [f"--positive={labels}" for labels in positive]
            rows = run(*launch.split(), "fedavg", *data.split(), *options)
            return json.loads(rows.splitlines()[-1])

        cells.loc[train].to_csv(folder / "train.csv", index=False)
        cells.loc[test].to_csv(folder / "test.csv", index=False)
        write_sites({"site": cells.loc[train], "test": cells.loc[test]}, table, folder)
        one = fedavg("--run-dir one", "--data train.csv --test-data test.csv")
        sites = fedavg(f"-n {SITES}", "--silo-data site{rank}.csv --test-data test{rank}.csv")
        answers = pd.read_csv(io.StringIO(run("predict", "one", "test.csv")), dtype=str)

    classes = [name.removeprefix("p_") for name in answers.columns[1:]]
    predicted = score(truth[test], classes, answers.iloc[:, 1:].to_numpy(float))
    result = {
        "rows": len(cells),
        "metric": metric,
        "scikit_learn": reference(table, truth, train, test),
        "one_file": one[metric],
        "four_sites": sites[metric],
        "predict_minus_reported": predicted - one[metric],
        "same_accuracy": accuracy_score(truth[test], answers["prediction"]) == one["accuracy"],
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
