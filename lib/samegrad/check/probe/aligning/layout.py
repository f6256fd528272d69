"""Works out which of the ranks' weights make up each weight of the single process.

Usually they have the same name and shape. But a pipeline stage or a rank's experts may be numbered from 0 again, and a
hand-written tensor-parallel layer holds only some rows or columns. Equal start values are the best clue to both. Where
the values differ, the pieces are taken in rank order.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from samegrad.check.records import Layout, Piece, ProcessRecord, WeightInfo
from samegrad.check.store import Store, key_of, raw_bytes

_RankKey = tuple[int, str]
_Targets = dict[_RankKey, str]  # for a rank's weight, the single process's key


@dataclass
class OwnWeight:
    """A weight of the single process, before it is given anything."""

    value: torch.Tensor
    aliases: list[str]
    trained: bool


def first_values(record: ProcessRecord) -> dict[str, str]:
    """The stored value of each of a process's weights, as it was first seen."""
    found: dict[str, str] = {}
    for update in record["updates"]:
        found = update["before"] | found
    return found


def start_values(record: ProcessRecord) -> dict[str, str]:
    """The same, and whole even where the record has sketches."""
    return first_values(record) | record.get("start", {})


def assemble(store: Store, replica: list[Piece], stored: Callable[[Piece], str | None]) -> torch.Tensor | None:
    """One whole tensor from a replica's pieces. An absent piece counts as zeros; None if all are absent."""
    parts = [(piece, store.get(key)) for piece in replica if (key := stored(piece)) is not None]
    if not parts or (dim := replica[0]["dim"]) is None:
        return parts[0][1] if parts else None
    shape = list(parts[0][1].shape)
    shape[dim] = sum(len(piece["indices"]) for piece in replica)
    whole = parts[0][1].new_zeros(shape)
    for piece, part in parts:
        whole.index_copy_(dim, torch.tensor(piece["indices"], dtype=torch.int64, device="cpu"), part)
    return whole


def find_layout(store: Store, own: dict[str, OwnWeight], ranks: list[ProcessRecord]) -> Layout:
    values = [start_values(record) for record in ranks]
    theirs = {
        (rank, key): info
        for rank, record in enumerate(ranks)
        for key, info in record["weights"].items()
        if key in values[rank] and (info["trained"] or info["used"] or info["changes"])
    }
    stored = {(rank, key): values[rank][key] for rank, key in theirs}
    holders: dict[str, list[_RankKey]] = defaultdict(list)
    for rank_key, target in sorted(_without_bystanders(_match_names(own, theirs, stored), theirs).items()):
        holders[target].append(rank_key)

    layout = Layout(replicas={}, guessed=[], misfits={}, loaded=False, scales={})
    for key, weight in own.items():
        shape = list(weight.value.shape)
        if not holders[key]:
            continue
        if all(theirs[each]["shape"] == shape for each in holders[key]):
            layout["replicas"][key] = [[Piece(rank=r, key=k, dim=None, indices=[])] for r, k in holders[key]]
            continue
        shards = {each: store.get(stored[each]) for each in holders[key]}
        sibling = layout["replicas"].get(re.sub(r"bias(?=$|@)", "weight", key), [])
        pieces = _place_by_value(weight.value, shards) or _place_like(sibling, shards)
        if not pieces and (pieces := _place_in_rank_order(shape, shards, stored)):
            layout["guessed"].append(key)
        if replicas := _group_into_replicas(pieces, shape):
            layout["replicas"][key] = replicas
        else:
            shapes = ", ".join(f"{theirs[each]['shape']} on rank {each[0]}" for each in holders[key])
            layout["misfits"][key] = f"has shape {shape} on 1 rank, which cannot be put together from {shapes}"
    return layout


def _match_names(
    own: dict[str, OwnWeight], theirs: dict[_RankKey, WeightInfo], stored: dict[_RankKey, str]
) -> _Targets:
    """The first way of matching that gives every trained weight of the single process a counterpart."""
    names = {alias: key for key, weight in own.items() for alias in weight.aliases} | {key: key for key in own}
    by_name = {each: names[each[1]] for each in theirs if each[1] in names}
    trained = {key for key, weight in own.items() if weight.trained}
    if trained <= set(by_name.values()):
        return by_name
    for start in (_match_values(own, stored, names), {}):
        targets = _match_shapes(_match_numbering(start, own, stored, names), own, theirs)
        if trained <= set(targets.values()):
            return targets
    return by_name


def _match_values(own: dict[str, OwnWeight], stored: dict[_RankKey, str], names: dict[str, str]) -> _Targets:
    """Weights whose start value is found just once, and the others of their blocks, such as a norm's ones."""
    keys_by_value = defaultdict(list)
    for key, weight in own.items():
        if not _is_constant(weight.value):
            keys_by_value[key_of(weight.value)].append(key)
    targets = {}
    for each, value in stored.items():
        if len(keys := keys_by_value[value.partition("-")[0]]) == 1:
            targets[each] = keys[0]
    renamed: dict[_RankKey, str] = {}  # "layers.0" of rank 1 is "layers.2", say
    for (rank, key), target in targets.items():
        ours, single = key.split(".")[:-1], target.split(".")[:-1]
        while ours and single:
            renamed.setdefault((rank, ".".join(ours)), ".".join(single))
            if ours.pop() != single.pop() or not any(part.isdigit() for part in ours):
                break
    for rank, key in stored.keys() - targets.keys():
        path = key
        while (path := path.rpartition(".")[0]) and (rank, path) not in renamed:
            pass
        if path and (candidate := renamed[rank, path] + key[len(path) :]) in names:
            targets[rank, key] = names[candidate]
    return targets


def _match_numbering(
    targets: _Targets, own: dict[str, OwnWeight], stored: dict[_RankKey, str], names: dict[str, str]
) -> _Targets:
    """Among names that differ only in their numbers, deal out the single process's to the ranks in turn."""
    targets, taken = dict(targets), set(targets.values())
    open_keys, open_by_rank = defaultdict(list), defaultdict[str, dict[int, list[str]]](lambda: defaultdict(list))
    for key in own:
        if key not in taken:
            open_keys[_without_numbers(key)].append(key)
    for rank, key in stored:
        if (rank, key) not in targets:
            open_by_rank[_without_numbers(key)][rank].append(key)
    for pattern, by_rank in open_by_rank.items():
        wanted, ours = open_keys[pattern], [(rank, key) for rank, keys in by_rank.items() for key in keys]
        if set(wanted) <= {key for _, key in ours} or len(ours) % len(wanted):
            targets |= {each: names[each[1]] for each in ours if each[1] in names}
            continue
        if len(ours) > len(wanted):  # data parallelism as well: ranks with equal values are replicas
            distinct = list(dict.fromkeys(stored[each] for each in ours))
            if len(distinct) == len(wanted):
                targets |= {each: wanted[distinct.index(stored[each])] for each in ours}
                continue
        targets |= {each: wanted[index % len(wanted)] for index, each in enumerate(ours)}
    return targets


def _match_shapes(targets: _Targets, own: dict[str, OwnWeight], theirs: dict[_RankKey, WeightInfo]) -> _Targets:
    """What is left may be wrapped in something else. It matches if it has the same shapes in the same order."""
    taken = set(targets.values())
    wanted = [key for key, weight in own.items() if weight.trained and key not in taken]
    left = [each for each, info in theirs.items() if info["trained"] and each not in targets]
    shapes = [list(own[key].value.shape) for key in wanted]
    if not wanted or [theirs[each]["shape"] for each in left] != shapes * (len(left) // len(wanted)):
        return targets
    return targets | {each: wanted[index % len(wanted)] for index, each in enumerate(left)}


def _without_bystanders(targets: _Targets, theirs: dict[_RankKey, WeightInfo]) -> _Targets:
    """A pipeline stage may keep the whole model, and run only its own layers. It is no replica of the others."""
    trains: dict[int, set[str]] = defaultdict(set)
    for (rank, key), target in targets.items():
        if theirs[rank, key]["has_gradient"]:
            trains[rank].add(target)

    def stands_by(rank: int, target: str) -> bool:
        others = [keys for keys in trains.values() if target in keys]
        own = trains.get(rank, set())
        if not own or not others or target in own:
            return False
        return all(2 * len(own & keys) < min(len(own), len(keys)) for keys in others)

    return {each: target for each, target in targets.items() if not stands_by(each[0], target)}


def _without_numbers(key: str) -> str:
    return re.sub(r"\d+", "#", key.partition("@")[0])


def _is_constant(value: torch.Tensor) -> bool:
    return not value.numel() or bool((value == value.flatten()[0]).all())


def _sharded_dim(shape: list[int], shards: Iterable[torch.Tensor]) -> int | None:
    shapes = [shard.shape for shard in shards]
    if any(len(each) != len(shape) for each in shapes):
        return None
    dims = {dim for each in shapes for dim, size in enumerate(each) if size != shape[dim]}
    return dims.pop() if len(dims) == 1 else None


def _slice_hashes(value: torch.Tensor, dim: int) -> list[bytes]:
    data, count = raw_bytes(value.movedim(dim, 0)), value.shape[dim]
    width = len(data) // max(count, 1)
    return [hashlib.sha1(data[index * width : (index + 1) * width]).digest() for index in range(count)]


def _place_by_value(value: torch.Tensor, shards: dict[_RankKey, torch.Tensor]) -> list[Piece]:
    """This also finds shards that are not one block, such as a rank's part of each of q, k and v."""
    if (dim := _sharded_dim(list(value.shape), shards.values())) is None:
        return []
    positions = {digest: index for index, digest in enumerate(_slice_hashes(value, dim))}
    found = {
        each: [positions.get(digest, -1) for digest in _slice_hashes(shard, dim)] for each, shard in shards.items()
    }
    if {index for indices in found.values() for index in indices} != set(range(value.shape[dim])):
        return []
    return [Piece(rank=rank, key=key, dim=dim, indices=indices) for (rank, key), indices in found.items()]


def _place_like(weight: list[list[Piece]], shards: dict[_RankKey, torch.Tensor]) -> list[Piece]:
    """A bias of zeros has the rows that its layer's weight has."""
    rows = {piece["rank"]: piece["indices"] for replica in weight for piece in replica if piece["dim"] == 0}
    if any(shard.shape != (len(rows.get(rank, [])),) for (rank, _), shard in shards.items()):
        return []
    return [Piece(rank=rank, key=key, dim=0, indices=rows[rank]) for rank, key in shards]


def _place_in_rank_order(
    shape: list[int], shards: dict[_RankKey, torch.Tensor], stored: dict[_RankKey, str]
) -> list[Piece]:
    """With more shards than fit, equal ones are replicas. Failing that, neighbouring ranks share one copy."""
    if (dim := _sharded_dim(shape, shards.values())) is None:
        return []
    sizes = {stored[each]: shard.shape[dim] for each, shard in shards.items()}
    equal_ones_are_replicas = sum(sizes.values()) == shape[dim]
    pieces, starts, position = [], dict[object, int](), 0
    for each, shard in shards.items():
        identity = stored[each] if equal_ones_are_replicas else each
        if identity not in starts:
            starts[identity] = position % shape[dim]
            position += shard.shape[dim]
        indices = list(range(starts[identity], starts[identity] + shard.shape[dim]))
        pieces.append(Piece(rank=each[0], key=each[1], dim=dim, indices=indices))
    return pieces


def _group_into_replicas(pieces: list[Piece], shape: list[int]) -> list[list[Piece]]:
    """Empty unless the distinct pieces cover the weight exactly once."""
    copies = defaultdict(list)
    for piece in pieces:
        copies[tuple(piece["indices"])].append(piece)
    covered = sorted(index for indices in copies for index in indices)
    if not pieces or covered != list(range(shape[pieces[0]["dim"] or 0])):
        return []
    count = max(map(len, copies.values()))
    return [[each[number % len(each)] for each in copies.values()] for number in range(count)]
