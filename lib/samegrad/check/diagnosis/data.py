"""What the ranks read, held against each other and against the single process."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from samegrad.agreement.report import Finding
from samegrad.check.diagnosis.activity import Activity
from samegrad.check.diagnosis.pairing import Comparison
from samegrad.check.diagnosis.record import CodedFinding, name_ranks
from samegrad.check.probe.aligning.joining import distinct_streams, in_turns, join_rows
from samegrad.check.records import LoaderPass

_MOST_STRANGERS = 0.25  # of the rows; a few checksums may differ by rounding alone
_MOST_PADDING = 1.3  # by which a sequence may grow, so that it divides among the ranks


@dataclass
class Rows:
    """The rows that the trained models were fed in one step."""

    ranks: list[Activity]
    single: Activity

    @property
    def _by_rank(self) -> list[tuple[int, ...]]:
        """A later stage of a pipeline is fed no rows, and is left out."""
        return [each.rows for each in self.ranks if each.row_count]

    @property
    def count(self) -> int:
        """On all ranks together. Ranks that share the model, and so read the same rows, count once."""
        total = sum(each.row_count for each in self.ranks)
        if self.split_the_sequence:
            return self.single.row_count
        distinct = sum({each.rows: each.row_count for each in self.ranks}.values())
        return distinct if distinct == self.single.row_count else total

    @property
    def same_on_all_ranks(self) -> bool:
        return len(self._by_rank) > 1 and len(set(self._by_rank)) == 1 and len(set(self._by_rank[0])) > 1

    @property
    def ranks_share_model(self) -> bool:
        """Whether the ranks work on the same rows, as in tensor, sequence or pipeline parallelism."""
        counts = {each.row_count for each in self.ranks} - {0}
        if len(self.ranks) == 1 or counts != {self.single.row_count}:
            return False
        return len(set(self._by_rank)) == 1 or self.split_the_sequence

    @property
    def split_the_sequence(self) -> bool:
        """Whether each row is fed to several ranks, each of which gets only a part of it.

        An input whose batch is its second dimension looks the same. Either way, the batch size is not at fault.
        """
        total, alone = sum(each.row_count for each in self.ranks), self.single.row_count
        if not alone or total <= alone or total % alone:
            return False
        # Rows that are only padded to a shorter length are not narrower by the number of ranks that share one.
        return _mean_width(self.ranks) * (total // alone) <= _MOST_PADDING * _mean_width([self.single])

    @property
    def have_the_same_widths(self) -> bool:
        return _widths(self.ranks) == _widths([self.single])

    @property
    def are_cut_otherwise(self) -> bool:
        """Whether any forward on the ranks has a batch that the single process does not feed as one."""
        own = {tuple(sorted(batch.rows)) for batch in self.single.forwards}
        return any(tuple(sorted(batch.rows)) not in own for each in self.ranks for batch in each.forwards)

    @property
    def repeat_a_batch(self) -> bool:
        """Whether two ranks that should each add rows of their own were fed the same batch. Chance does not do that."""
        if sum(each.row_count for each in self.ranks) != self.single.row_count:
            return False
        batches = [
            batch for each in self.ranks for batch in {tuple(f.rows) for f in each.forwards} if len(set(batch)) > 1
        ]
        return len(set(batches)) < len(batches)

    @property
    def miscounted(self) -> bool:
        return self.count != self.single.row_count and not self.ranks_share_model

    @property
    def repeats(self) -> int:
        """How many more repeated rows the ranks have than the single process."""
        if self.ranks_share_model or (self._are_tokens and not self.miscounted):
            return 0
        theirs, own = self._all_rows, self.single.rows
        return max(len(theirs) - len(set(theirs)) - (len(own) - len(set(own))), 0)

    @property
    def strangers(self) -> int:
        """How many of the ranks' rows the single process lacks. Rows that are padded otherwise cannot be told."""
        if not self.have_the_same_widths or len(_widths(self.ranks)) > 1:
            return 0
        return (Counter(self._all_rows) - Counter(self.single.rows)).total()

    @property
    def are_others(self) -> bool:
        """Whether the ranks have read other data than the single process."""
        return self.strangers >= (1 if self._are_tokens else _MOST_STRANGERS * max(self.count, 1))

    @property
    def _are_tokens(self) -> bool:
        """In a batch that is packed into one dimension, each token is a row. Other data then has many of the same."""
        return _widths([self.single]) == {()} and len(set(self.single.rows)) < len(self.single.rows)

    @property
    def _all_rows(self) -> list[int]:
        by_rank = self._by_rank
        if sum(map(len, by_rank)) != self.count:
            by_rank = list(dict.fromkeys(by_rank))
        return [row for rows in by_rank for row in rows]

    def are_in_order(self, interleave: bool) -> bool:
        """Whether the single process has the ranks' rows in the order in which their draws were joined."""
        if not self.have_the_same_widths or len(_widths(self.ranks)) > 1:
            return not interleave
        turns = in_turns([[forward.rows for forward in each.forwards] for each in self.ranks])
        return tuple(row for turn in turns for row in join_rows(turn, interleave)) == self.single.rows

    def describe(self) -> str:
        """How the ranks' rows differ from the single process's, if they do."""
        if self.miscounted:
            repeats = f" {self.repeats} of them are repeats." if self.repeats else ""
            return f"The ranks together saw {self.count} rows, and the single process {self.single.row_count}.{repeats}"
        if self.same_on_all_ranks and not self.ranks_share_model:
            return "Every rank saw the same rows."
        if self.repeats:
            return f"Of the {self.count} rows that the ranks saw, {self.repeats} are repeats."
        if self.strangers:
            return f"Of the {self.count} rows that the ranks saw, {self.strangers} are not the single process's."
        return ""


def _widths(processes: list[Activity]) -> set[tuple[int, ...]]:
    return {tuple(forward.width) for each in processes for forward in each.forwards}


def _mean_width(processes: list[Activity]) -> float:
    widths = [math.prod(forward.width) for each in processes for forward in each.forwards]
    return sum(widths) / len(widths)


def loader_faults(comparison: Comparison) -> tuple[list[Finding], list[str]]:
    """Findings and warnings about how the training's DataLoaders split their datasets.

    The single process is given the ranks' samples, so its gradient cannot show these faults.
    """
    findings: dict[str, Finding] = {}  # one for each loader, however many epochs show it
    warnings = []
    for single, ranks in _training_passes(comparison):
        where = f"The DataLoader that is read in {single['place'].rpartition(' (')[0]}"
        kind, text = _coverage(single, ranks) or _disagreement(comparison, ranks) or _shards(single, ranks) or ("", "")
        if kind == "warning":
            warnings.append(f"{where} {text}")
        elif kind:
            kind, code = ("direction", kind) if kind == "rows_repeated" else (kind, "data")
            findings.setdefault(where, CodedFinding(kind, [], comparison.all_ranks, None, f"{where} {text}", code))
    return list(findings.values()), warnings


def _training_passes(comparison: Comparison) -> Iterator[tuple[LoaderPass, list[LoaderPass]]]:
    for single in comparison.single["loaders"]:
        ranks = [each for record in comparison.ranks for each in record["loaders"] if each["place"] == single["place"]]
        is_used = single["trains"] and single["batches"] and all(each["batches"] for each in ranks)
        if is_used and len(ranks) == comparison.world_size > 1:
            yield single, ranks


def _rows_in_epoch(loader: LoaderPass) -> int | None:
    """An upper bound, since the last batch may be short."""
    return None if loader["batch_count"] is None else loader["batch_count"] * max(map(len, loader["batches"]))


def _varying_fields(loader: LoaderPass) -> dict[int, tuple[int, ...]]:
    """The fingerprint's columns, without those that are random, or the same in every sample."""
    return {index: c for index, c in enumerate(zip(*loader["fingerprint"])) if all(c) and len(set(c)) > 1}


def _differing_fields(first: LoaderPass, other: LoaderPass) -> tuple[int, int]:
    """How many fields differ between two ranks' datasets, and how many were compared."""
    ours, theirs = _varying_fields(first), _varying_fields(other)
    same = [all(a == b for a, b in zip(ours[index], theirs[index])) for index in ours.keys() & theirs.keys()]
    return same.count(False), len(same)


def _disagreement(comparison: Comparison, ranks: list[LoaderPass]) -> tuple[str, str] | None:
    """Each rank takes its share by index, but their datasets are not the same."""
    first, length = ranks[0], ranks[0]["dataset_length"]
    if not length or (_rows_in_epoch(first) or length) >= length:
        return None
    if odd := [rank for rank, each in enumerate(ranks) if each["subset"] != first["subset"]]:
        return "unsynced", (
            f"has another subset of the data on {name_ranks(odd)} than on rank 0. So rows are repeated and dropped, "
            "and what one rank holds out, another trains on. Split the data under a seed that all ranks share."
        )
    for rank, other in enumerate(ranks):
        differing, compared = _differing_fields(first, other)
        if not differing and other["dataset_length"] == length:
            continue
        shared_samples = set(map(tuple, first["fingerprint"])) & set(map(tuple, other["fingerprint"]))
        if differing == compared and not shared_samples and _drew_other_values_in_setup(comparison):
            return "warning", "has other random data on each rank. That is harmless only if the data is synthetic."
        if 0 < differing < compared:
            return "unsynced", (
                f"has samples that agree between rank 0 and rank {rank} in some fields and not in others, so the ranks "
                "train on contradictory data. Do ids come from the order of a set, or from an unseeded draw?"
            )
        return "unsynced", (
            f"takes each rank's share by index, but rank {rank} has other samples at those indices than rank 0. "
            "Does the dataset depend on an unseeded shuffle, or on the order of a set?"
        )
    return None


def _shards(single: LoaderPass, ranks: list[LoaderPass]) -> tuple[str, str] | None:
    """Each rank has a dataset of its own. Its fingerprint is only a sample, so this may miss a fault in a large one."""
    samples = set(map(tuple, single["fingerprint"]))
    is_sharded = all((each["dataset_length"] or 0) < (single["dataset_length"] or 0) for each in ranks)
    if not is_sharded or len(samples) < len(single["fingerprint"]):
        return None
    distinct = [ranks[index] for index in distinct_streams([each["fingerprint"] for each in ranks])]
    theirs = [sample for each in distinct for sample in set(map(tuple, each["fingerprint"]))]
    if len(theirs) - len(set(theirs)) >= len(ranks):  # fewer may be padding
        return "direction", (
            "has some of the same samples on several ranks, so rows are repeated and dropped. Does each rank cut its "
            "part out of an unseeded shuffle, or out of a set?"
        )
    # Fields that differ in every sample tell which sample it is. The others are its labels.
    inputs = [index for index, column in _varying_fields(single).items() if len(set(column)) == len(column)]
    known = {tuple(sample[index] for index in inputs): sample for sample in samples}
    alike = [sample for sample in theirs if inputs and len(sample) == len(single["fingerprint"][0])]
    if sum(known.get(tuple(sample[index] for index in inputs), sample) != sample for sample in alike) > 1:
        return "unsynced", (
            "gives some inputs other labels on the ranks than in the single process. Do ids come from the order of a "
            "set, or from an unseeded draw?"
        )
    return None


def _drew_other_values_in_setup(comparison: Comparison) -> bool:
    first, *others = (record["draws"] for record in comparison.ranks)
    return any(
        not summary["permutation"] and place in other and other[place]["checksums"] != summary["checksums"]
        for place, summary in first.items()
        for other in others
        if not summary["in_training"]
    )


def _coverage(single: LoaderPass, ranks: list[LoaderPass]) -> tuple[str, str] | None:
    """Over an epoch, the ranks read only a part of the dataset, or read each other's rows."""
    if not single["given"] or len(set(single["indices"])) < len(single["indices"]):
        return None  # a sampler that draws with replacement promises neither
    own, theirs = _rows_in_epoch(single), [_rows_in_epoch(each) or 0 for each in ranks]
    one_batch = max(len(single["batches"][0]), sum(len(each["batches"][0]) for each in ranks))  # may be cut or padded
    if own and all(theirs) and sum(theirs) < own - one_batch:
        return "direction", (
            f"gives the ranks together about {sum(theirs)} rows an epoch, and the single process about {own}, so rows "
            "are dropped. Is the data split twice?"
        )
    same_dataset = all(_differing_fields(single, each)[0] == 0 < _differing_fields(single, each)[1] for each in ranks)
    distinct = [ranks[index] for index in distinct_streams([each["batches"] for each in ranks])]
    indices = [index for each in distinct for index in set(each["indices"])]
    too_many = one_batch
    if len(single["indices"]) == single["dataset_length"]:  # a whole epoch was seen, so its padding is known
        too_many = min(one_batch, max(len(indices) - len(single["indices"]), 0) + len(ranks))
    if same_dataset and (repeats := len(indices) - len(set(indices))) >= too_many:
        return "rows_repeated", f"gives several ranks the same rows: {repeats} of the first {len(indices)} are repeats."
    return None
