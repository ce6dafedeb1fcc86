"""Each split of a pipeline's trees as a condition on a raw column.

The steps before the trees must turn each column into features of its own. They are then probed, not interpreted: a
bisection over all floats finds the first raw value that changes a split, whatever scaling and rounding come between.
"""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import scipy

from unmask.core.table_case import TableCase
from unmask.criteria.base import Criterion
from unmask.data.npz import Array
from unmask.errors import first_line, imported
from unmask.models.categories import booster_of
from unmask.models.frames import categories_of, parts_of
from unmask.models.nesting import derives_from
from unmask.provers.base import NoProof
from unmask.provers.trees import supported
from unmask.provers.trees.readers import CATEGORICAL, read_trees

HUGE = 1e30
MOST_LISTED = 2000  # numbers that encoders know as categories, each of which is probed


class Splits:
    def __init__(self, case: TableCase) -> None:
        self.case, model = case, case.target.model
        if not supported.has_trees(model):
            raise NoProof("")
        if case.target.random:
            raise NoProof("its answers vary from call to call")
        if type(criterion := case.target.criterion) is not Criterion and not criterion.reads_probabilities:
            raise NoProof("the solver reads only classifiers that go by their top score or by a threshold")
        try:
            self._unpack_pipeline(model)
            self.ensemble = read_trees(self.last)
            if case.target.criterion.reads_probabilities:  # a tie then goes by the criterion
                self.ensemble = replace(self.ensemble, votes=False)
            self._index_nodes()
            self._trace_columns()
        except NoProof:
            raise
        except Exception as error:  # such as a step that refuses the values that it is probed with
            raise NoProof(f"its splits could not be traced back to the columns ({first_line(error)})") from error

    def features(self, rows: Array) -> Array:
        x = self._transformed(rows)
        return np.asarray(x.toarray() if scipy.sparse.issparse(x) else x, np.float64)

    def leftward(self, features: Array) -> Array:
        """Where each node sends one row."""
        nodes = self.ensemble.nodes
        return self.ensemble.goes_left(np.arange(len(nodes.left)), features[np.where(nodes.left < 0, 0, nodes.feature)])

    def sums(self, rows: Array) -> Array:
        """The sum of each row's leaves."""
        features, ensemble = self.features(rows), self.ensemble
        tested = ensemble.nodes.feature
        return ensemble.sums(len(rows), lambda at, nodes: ensemble.goes_left(nodes, features[at, tested[nodes]]))

    def offset(self, rows: Array) -> Array:
        """The constant in the library's own scores. `Agreement` shows whether it is the same for all rows."""
        self.case.target.meter.charge(len(rows))
        return np.asarray(np.median(self.ensemble.scores(self._transformed(rows)) - self.sums(rows), 0))

    def _transformed(self, rows: Array) -> Any:
        x = self.case.target.prepared(rows)
        with warnings.catch_warnings(action="ignore"):  # about probes
            for step in self.before:
                x = step.transform(x)
        if scipy.sparse.issparse(x) and derives_from(self.last, "xgboost", "XGBModel"):
            raise NoProof("XGBoost reads the zeros of a sparse matrix as missing")
        categorical = (isinstance(dtype, imported("pandas").CategoricalDtype) for dtype in getattr(x, "dtypes", ()))
        if booster_of(self.last) is not None and any(categorical):
            raise NoProof(CATEGORICAL)
        return x

    def _unpack_pipeline(self, model: Any) -> None:
        self.before, self.last = list[Any](), model
        while derives_from(self.last, "sklearn.pipeline", "Pipeline"):
            supported.check_class(self.last, supported.PIPELINES)
            *steps, self.last = (step for _, step in self.last.steps)
            self.before += [step for step in steps if step is not None and step != "passthrough"]
        for step in self.before:
            for part in parts_of(step):
                supported.check_step(part)

    def _index_nodes(self) -> None:
        """Records each node's tree and parent, the leaves under it, and the slack that rounding needs."""
        nodes, roots = self.ensemble.nodes, self.ensemble.roots
        count, everywhere = len(nodes.left), np.ones(len(nodes.left), bool)
        self.tree = np.searchsorted(roots, np.arange(count), "right") - 1
        reached = self.ensemble.reachable(everywhere, everywhere)
        self.inner, leaves = reached[nodes.left[reached] >= 0], reached[nodes.left[reached] < 0]
        self.parent = parent = np.full(count, -1)
        parent[nodes.left[self.inner]] = parent[nodes.right[self.inner]] = self.inner
        pairs, above = [], leaves
        largest = np.zeros(len(roots))
        np.maximum.at(largest, self.tree[leaves], np.abs(nodes.value[leaves]).max(1))
        self.slack = (2e-6 if self.ensemble.strict else 1e-9) * (1 + largest.sum())  # XGBoost sums in float32
        while len(leaves):
            pairs.append((above, leaves))
            above, leaves = parent[above][parent[above] >= 0], leaves[parent[above] >= 0]
        places = tuple(map(np.concatenate, zip(*pairs, strict=True)))
        self.under = scipy.sparse.csr_array((np.ones(len(places[0])), places), shape=(count, count))

    def _trace_columns(self) -> None:
        constraints, nodes, values = self.case.constraints, self.ensemble.nodes, self.case.table.values
        base = values[self.case.numbers[0]]
        # Features are taken to be frozen unless a probe moves them.
        self.by_choice, self.by_column = list[tuple[Array, Array]](), dict[int, tuple[Array, Array, Array]]()
        for choice in constraints.choices:
            settings = np.concatenate([choice.options, np.unique(values[self.case.numbers][:, choice.columns], axis=0)])
            probes = np.tile(base, (len(settings), 1))
            probes[:, choice.columns] = settings
            features = self.features(probes)
            splits = self._splitting_on(features)
            lefts = self.ensemble.goes_left(splits, features[: len(choice.options), nodes.feature[splits]])
            self.by_choice.append((splits, lefts))
        words = (word for step in self.before for word in categories_of(step))
        listed = {word for word in words if isinstance(word, int | float | np.number)}
        if len(listed) > MOST_LISTED:
            raise NoProof(f"its encoders know more than {MOST_LISTED} numbers as categories")
        for at in [*(number.column for number in constraints.numbers), *constraints.moving]:
            seen = values[np.isfinite(values[:, at]), at]
            if np.abs(seen).max(initial=0) > 1e-6 * HUGE:
                raise NoProof(f"column {self.case.table.names[at]!r} has numbers too large for the solver")
            grid = np.unique(np.nan_to_num([*seen[:100], *listed, -HUGE, HUGE]))
            probes = np.tile(base, (2 * len(grid) - 1, 1))
            probes[:, at] = np.sort(np.concatenate([grid, (grid[1:] + grid[:-1]) / 2]))
            features = self.features(probes)
            splits = self._splitting_on(features)
            steps = np.diff(features[:, np.unique(nodes.feature[splits])], axis=0)
            if not ((steps >= -1e-12).all(0) | (steps <= 1e-12).all(0)).all():
                raise NoProof(f"a step reorders the values of {self.case.table.names[at]!r}; make it a category")
            low_left, high_left = self.ensemble.goes_left(splits, features[[0, -1]][:, nodes.feature[splits]])
            self.by_column[at] = splits[low_left != high_left], np.empty(0), high_left[low_left != high_left]
        self._bisect(base)

    def _splitting_on(self, features: Array) -> Array:
        varies = ~np.isclose(features, features[0], rtol=0, atol=0, equal_nan=True).all(0)
        return np.asarray(self.inner[varies[self.ensemble.nodes.feature[self.inner]]])

    def _bisect(self, base: Array) -> None:
        """Finds the raw value at which each split changes sides. One probe row serves a split of every column."""
        nodes, goes_left, searches = self.ensemble.nodes, self.ensemble.goes_left, {}
        for at, (splits, _, high_left) in self.by_column.items():
            pairs = np.column_stack([nodes.feature[splits], nodes.threshold[splits]])
            _, first, inverse = np.unique(pairs, axis=0, return_index=True, return_inverse=True)
            ends = [np.full(len(first), _ordinal(np.array(end).view(np.int64))) for end in (-HUGE, HUGE)]
            searches[at] = splits[first], high_left[first], inverse.ravel(), *ends
        probes = np.tile(base, (max((len(search[0]) for search in searches.values()), default=0), 1))
        for _ in range(64 if len(probes) else 0):
            for at, (splits, _, _, low, high) in searches.items():
                probes[: len(splits), at] = _ordinal(_middle(low, high)).view(np.float64)
            features = self.features(probes)
            for splits, high_left, _, low, high in searches.values():
                is_high = goes_left(splits, features[np.arange(len(splits)), nodes.feature[splits]]) == high_left
                middle = _middle(low, high)
                low[:], high[:] = np.where(is_high, low, middle), np.where(is_high, middle, high)
        for at, (_, _, inverse, _, high) in searches.items():
            splits, _, high_left = self.by_column[at]
            self.by_column[at] = splits, _ordinal(high).view(np.float64)[inverse], high_left


def _ordinal(bits: Array) -> Array:
    """A float's bits as an integer that sorts as the float does. It is its own inverse."""
    return np.asarray(bits ^ ((bits >> 63) & np.int64(2**63 - 1)))


def _middle(low: Array, high: Array) -> Array:
    return np.asarray((low >> 1) + (high >> 1) + (low & high & 1))
