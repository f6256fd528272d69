"""What stands beside the verdict: warnings about what is legal but suspect, and the conditions of the comparison."""

from samegrad.agreement.report import abbreviate_names
from samegrad.check.diagnosis import randomness
from samegrad.check.diagnosis.data import Rows
from samegrad.check.diagnosis.pairing import Comparison
from samegrad.check.records import DEFAULT_STEPS, Settings


def warnings_of(comparison: Comparison, rows: Rows | None) -> list[str]:
    """`rows` are those of the last step that was looked at."""
    found = []
    shares_rows = rows is not None and rows.same_on_all_ranks
    if randomness.dropout_is_alike(comparison) and not (rows is not None and rows.ranks_share_model):
        found.append("Every rank draws the same dropout masks. Once the model is built, add the rank to the seed.")
    if shares_rows and randomness.dropout_differs(comparison):
        found.append(
            "The ranks read the same rows, but draw different dropout masks. If they split one model, masks on its "
            "replicated activations must be equal. The check gave them equal masks, so it would not see that fault."
        )
    for line in dict.fromkeys(randomness.equal_draws(comparison)):
        found.append(f"Every rank draws the same random numbers in {line}. Add the rank to the seed.")
    if shares_rows and not _splits_model(comparison):
        found.append("Every rank saw the same rows. Unless the ranks split one model, the data is not split.")
    if any(record["masks_redrawn"] for record in comparison.ranks):
        found.append("A second pass over the same rows draws other dropout masks than the first.")
    for name in sorted({name for record in comparison.ranks for name in record["reduction_dtypes"]}):
        found.append(
            f"Gradients are summed over ranks in {name.removeprefix('torch.')}. That rounds them more with every rank, "
            "and the check had to allow for it. Reduce in float32 if you can."
        )
    if scales := {key: scale for key, scale in comparison.layout["scales"].items() if comparison.is_trained(key)}:
        factor = max(max(scale, 1 / scale) for scale in scales.values())
        found.append(
            f"The initial scale of {abbreviate_names([comparison.labels[key] for key in scales])} depends on how the "
            f"model is split, by a factor of up to {factor:.2g}. The gradients were compared at the ranks' weights, "
            "but 1 rank would train from others. Take the fan-in and the depth from the whole model."
        )
    return found


def _splits_model(comparison: Comparison) -> bool:
    """Whether the ranks compute different parts of the model, and so are meant to read the same rows."""
    steps = comparison.ranks[0]["updates"][0]["parameters"].values()
    replica_counts = [len(comparison.replicas(key)) for key in comparison.labels if comparison.is_trained(key)]
    return any("tensor parallelism" in each["reduced_by"] for each in steps) or any(
        0 < count < comparison.world_size for count in replica_counts
    )


def describe_tolerance(comparison: Comparison, allowed: list[float]) -> str:
    """`allowed` has what each gradient that was compared was held to."""
    dtype = str(comparison.dtype).removeprefix("torch.")
    if comparison.noise is None or not allowed:
        return f"The tolerance is {max(allowed, default=comparison.tolerance):g}, for {dtype}."
    return (
        f"The single process was run again to measure how far rounding in {dtype} moves each gradient. That allows "
        f"errors from {min(allowed):.2g} to {max(allowed):.2g}, depending on the parameter."
    )


def conditions_of(comparison: Comparison, steps_compared: int, gradients_only: bool) -> list[str]:
    notes = []
    if comparison.layout["loaded"]:
        notes.append("The single process was given the ranks' start weights.")
    if sharded := [key for key, replicas in comparison.layout["replicas"].items() if len(replicas[0]) > 1]:
        names = abbreviate_names([comparison.labels[key] for key in sharded])
        notes.append(f"The ranks' shards were put together for {names}.")
    notes += sorted({each for record in comparison.everyone for each in record["conditions"]})
    if not comparison.single["updates"][0]["optimizer"]:
        notes.append("The script has no torch optimizer, so the change of the weights stood in for the gradient.")
    elif gradients_only:
        notes.append("The update was not held against the single process's.")
    if steps_compared > 1:
        notes.append("After each step the single process took over the ranks' weights, so each step is judged alone.")
    return notes


def shortfall(settings: Settings, steps_compared: int) -> list[str]:
    wanted = settings["steps"] or DEFAULT_STEPS
    if steps_compared >= wanted:
        return []
    return [f"Only {steps_compared} of {wanted} steps were compared: the script took no more."]
