"""Score the scikit-learn estimators, with their default settings, on two tables.

    python examples/tabular.py housing housing.csv
    python examples/tabular.py adult adult-train.csv adult-test.csv

The first is the California housing table, of which a random fifth is held out. The others are the
two parts of UCI Adult, which have no header.
"""

import argparse

import pandas as pd
from sklearn.model_selection import train_test_split

from treadle.sklearn import Classifier, Regressor


def score(estimator, train: pd.DataFrame, test: pd.DataFrame, target: str) -> float:
    """Fit on the table as it is: the estimators encode text, fill gaps and scale."""
    estimator.fit(train.drop(columns=target), train[target])
    print(estimator.explain())
    return estimator.score(test.drop(columns=target), test[target])


def read_adult(path: str) -> pd.DataFrame:
    table = pd.read_csv(path, header=None, skipinitialspace=True, comment="|").rename(columns=str)
    return table.assign(income=table.pop("14").str.rstrip("."))  # Test labels end in a full stop.


def main() -> None:
    parser = argparse.ArgumentParser(description="Score the default estimators on a table.")
    tables = parser.add_subparsers(dest="table", required=True)
    tables.add_parser("housing").add_argument("path")
    tables.add_parser("adult").add_argument("paths", nargs=2, help="the training and test files")
    arguments = parser.parse_args()

    if arguments.table == "housing":
        train, test = train_test_split(pd.read_csv(arguments.path), test_size=0.2, random_state=0)
        print(f"Test R2: {score(Regressor(random_state=0), train, test, 'median_house_value'):.4f}")
    else:
        train, test = map(read_adult, arguments.paths)
        print(f"Test accuracy: {score(Classifier(random_state=0), train, test, 'income'):.4f}")


if __name__ == "__main__":
    main()
