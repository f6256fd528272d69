"""Every cause that the check can name. `proof.py` says when it does, and `facts/` measures what they assert.

A sentence claims no more than its facts show, and its fix leaves alone what agrees. Where several mistakes give the
same measurements, it names them all. Each row has an example in tests/check/examples.
"""

from typing import NamedTuple

from samegrad.check.diagnosis.record import Phase

GATHER, SCALING, GRADCACHE = "01_gather_with_grad", "02_loss_scaling", "03_gradcache"
PIPELINE, SEQUENCE, CLINIC = "04_pipeline_fsdp", "06_sequence_parallel", "08_debugging_clinic"
_USE_GATHER = (
    "Use torch.distributed._functional_collectives.all_gather_single_autograd (all_gather_tensor_autograd in older "
    "releases) or samegrad's gather_with_grad, whose backward sums over ranks."
)
_DATA_IS_RIGHT = "same_loss parts_fit step_skipped forwards_unreached"


class Cause(NamedTuple):
    id: str
    phase: Phase
    lesson: str
    asserts: str  # the names of facts, each of which must have been measured
    says: str
    fix: str
    narrows: str = ""  # the id of a more general cause
    unless: str = ""  # the names of facts, none of which may have been measured


# fmt: off
_ROWS = [
    # Before the first step
    Cause("start_differs", "forward", CLINIC, "start_differs",
          "Each rank has start weights of its own, and nothing makes them equal.",
          "Build or load them alike on every rank, or call torch.distributed.broadcast on them."),
    Cause("twin_shards", "forward", SEQUENCE, "twin_shards",
          "The ranks make the same values for different shards, as when all draw them under one seed.",
          "Draw the whole weight and keep a slice, or add the shard's number to the seed while you draw it."),
    Cause("uninitialised", "forward", PIPELINE, "uninitialised",
          "These weights get memory, and nothing then gives them values.",
          "Call reset_parameters() or torch.nn.init on them, or load them, once they have their memory."),
    Cause("stale_optimizer", "update", PIPELINE, "stale_optimizer",
          "The model's parameters were replaced after the optimizer had taken them.",
          "Build the optimizer last. With FSDP2, call reshard() before you do."),

    # The data
    Cause("batch_unscaled", "data", CLINIC, "rows_times_world",
          "The per-rank batch is left unscaled: each rank reads as many rows as the single process.",
          "Keep the global batch fixed: pass the batch size as '{{{rows}/world}}'.",
          unless=f"{_DATA_IS_RIGHT} split_layers_get_other_rows"),
    Cause("split_layers_get_other_rows", "data", SEQUENCE, "split_layers_get_other_rows",
          "The ranks split the layers' weights among them, but each reads other rows.",
          "Give the ranks of one tensor-parallel group the same rows: sample by the data-parallel rank.",
          unless=_DATA_IS_RIGHT),
    Cause("same_rows", "data", CLINIC, "same_rows never_split",
          "The data is not split: each rank reads the same rows.",
          "Use a DistributedSampler or slice by rank, and check the rank and the number of replicas that it is given.",
          unless=_DATA_IS_RIGHT),
    Cause("no_longer_split", "data", CLINIC, "same_rows split_before",
          "The data was split in the earlier steps. Since step {step}, each rank reads the same rows.",
          "Whatever reseeds, restores or rebuilds the source of the rows must keep it different on each rank.",
          unless=_DATA_IS_RIGHT),
    Cause("own_shuffles", "data", CLINIC, "rows_differ own_shuffles",
          "Each rank takes its share of another shuffle, so rows are repeated and dropped.",
          "Shuffle under a seed that all ranks share.",
          unless=f"{_DATA_IS_RIGHT} rows_times_world same_rows"),
    Cause("rows_repeated", "data", CLINIC, "rows_repeated",
          "The ranks' shares overlap, so some rows count several times.",
          "Give each row to exactly one rank. A DistributedSampler needs the same seed and epoch on every rank.",
          unless=f"{_DATA_IS_RIGHT} rows_times_world same_rows own_shuffles"),
    Cause("sampler_pads", "data", CLINIC, "repeats_fill_up",
          "The sampler pads: it repeats rows to fill every rank, and those rows count twice.",
          "Use a row count that divides, or leave the repeats out of the loss.",
          narrows="rows_repeated"),
    Cause("rows_dropped", "data", CLINIC, "rows_dropped",
          "The ranks read only some of the single process's rows in this step, so rows are dropped.",
          "Keep the global batch fixed, and give the remainder of a division to some rank.",
          unless=f"{_DATA_IS_RIGHT} same_rows rows_repeated"),
    Cause("data_by_chance", "data", CLINIC, "agrees_when_alike",
          "Each rank builds or splits the data in its own way.",
          "Seed that, and sort what comes out of a set."),

    # The forward
    Cause("empty_mean", "forward", SCALING, "nan_loss no_targets",
          "A rank or microbatch has no targets, and its mean over them is 0 / 0.",
          "Sum the losses with reduction='sum', and divide by the global count."),
    Cause("batch_norm", "forward", GRADCACHE, "batch_norm other_loss direction",
          "BatchNorm in {modules} takes its statistics from the rank's or microbatch's own rows.",
          "Use torch.nn.SyncBatchNorm or LayerNorm, or put it in eval mode.",
          unless="rows_differ parts_fit"),
    Cause("local_statistic", "forward", SCALING, "local_statistic other_loss",
          "`{operation}` in {line} covers only one rank's or microbatch's part, and is used where the single process "
          "has that of the whole.",
          "All-reduce it over the ranks that hold the parts, or gather its input, before it is used.",
          unless="rows_differ parts_fit weighted_apart term_scaled batch_norm fewer_classes nan_loss"),
    Cause("fewer_classes", "forward", GATHER, "fewer_classes other_loss",
          "Each rank's or microbatch's softmax covers only some of the candidates: its own in-batch negatives, or its "
          "own shard of the classes.",
          f"Gather them first, and use GradCache across microbatches. {_USE_GATHER}",
          unless="rows_differ parts_fit"),
    Cause("targets_lost", "forward", SEQUENCE, "fewer_targets sequence_split other_loss",
          "Targets are lost where the sequence is cut, as when the labels are shifted after the split.",
          "Shift the labels on the whole sequence, and split them afterwards.",
          unless="rows_differ parts_fit"),
    Cause("same_positions", "forward", SEQUENCE, "same_slice sequence_split other_loss",
          "The ranks hold different parts of the sequence, but `{operation}` in {line} gives all of them the same "
          "positions.",
          "Use the positions that the rank's tokens have in the whole sequence.",
          unless="rows_differ parts_fit labels_pick_others fewer_classes fewer_targets"),
    Cause("wrong_labels", "forward", SEQUENCE, "labels_pick_others other_loss",
          "The labels do not belong to the rows, positions or classes that they are paired with.",
          "Split, shift and reorder the labels exactly as the logits.",
          unless="rows_differ parts_fit"),
    Cause("wrong_gathered_labels", "forward", GATHER, "classes_are_gathered",
          "The labels point at the wrong gathered rows.",
          "A gather lays out all of rank 0's rows, then all of rank 1's. Offset the labels by the earlier ranks' rows, "
          "and gather different kinds of row, such as two views, separately.",
          narrows="wrong_labels"),
    Cause("input_changed", "forward", GRADCACHE, "input_changed",
          "The pass without a graph, in {line}, changes its inputs in place. The next pass gets other inputs.",
          "Give the first pass a clone(), or stop the model from writing into its arguments.",
          unless="parts_fit"),
    Cause("new_masks", "forward", GRADCACHE, "agrees_without_dropout",
          "The second pass draws new masks.",
          "Restore the first pass's random state before it, as torch.utils.checkpoint does with preserve_rng_state."),
    Cause("only_in_16_bits", "forward", CLINIC, "agrees_in_float32",
          "The two runs round in different places, or one of them overflows or underflows.",
          "Keep long sums, counts, positions and the reduction of gradients in float32."),

    # The weight of the loss, and of its parts
    Cause("loss_scaled", "forward", SCALING, "factor_in_loss",
          "The loss has a divisor or a weight that changes with the split. For the way in which its gradients are "
          "reduced, it is {factor} times what it should be.",
          "Divide the summed loss once, by the count of the whole step. Where the ranks' gradients are averaged, "
          "multiply it by their number."),
    Cause("loss_times_world", "forward", SCALING, "factor_is_world averaged",
          "The loss is multiplied by the world size, or summed over the ranks.",
          "Divide it by the world size. A gather whose backward sums over ranks needs no such factor.",
          narrows="loss_scaled", unless="stages agreed_before fewer_microbatches"),
    Cause("loss_divided_and_averaged", "forward", SCALING, "factor_is_one_over_world averaged",
          "The loss is summed, or already divided by a global count or the world size, and then the gradients are "
          "averaged.",
          "Multiply the loss by the world size to undo the average.",
          narrows="loss_scaled", unless="stages layers_split agreed_before fewer_microbatches"),
    Cause("microbatches_not_divided", "forward", SCALING, "factor_is_microbatches",
          "The microbatches' mean losses are added up, and not divided by the number of accumulation steps.",
          "Divide each microbatch's loss by their number. torch's pipeline schedules do that with scale_grads=True.",
          narrows="loss_scaled", unless="ranks_multiply_loss agreed_before fewer_microbatches"),
    Cause("microbatches_divided_twice", "forward", SCALING, "factor_is_one_over_microbatches",
          "The loss is divided by the number of accumulation steps once too often.",
          "Divide only once. A trainer may do it for you, and a count of the whole step's tokens includes it.",
          narrows="loss_scaled", unless="agreed_before fewer_microbatches"),
    Cause("short_window", "forward", SCALING, "short_window",
          "This step has only {microbatches} microbatches, but its loss is divided by the usual {usual}.",
          "Divide by the number of microbatches that the step really has, or by its count of rows or tokens.",
          narrows="loss_scaled"),
    Cause("own_divisor", "forward", SCALING, "weighted_apart",
          "Each rank or microbatch has a divisor or a weight of its own{term}, as in a mean of means.",
          "Sum the losses, and divide by one total that is taken over all ranks and microbatches."),
    Cause("mean_of_means", "forward", SCALING, "weights_follow_count",
          "A mean of means{term}: each rank or microbatch divides by its own number of {unit}.",
          "Sum the losses with reduction='sum', and divide once by the global number of {unit}, as token_weighted "
          "does.",
          narrows="own_divisor"),
    Cause("term_scaled", "forward", SCALING, "term_scaled",
          "In the gradient, {term} counts {count} times{matching}. The other terms are right.",
          "Divide this term by {count}, and leave the other terms as they are.",
          unless="own_share_only"),
    Cause("term_covers_shard", "forward", SEQUENCE, "term_is_shards_mean",
          "The ranks split the layers, and each takes {term} as a mean over its own shard. It is never reduced over "
          "the ranks.",
          "Sum it over the ranks, as the other terms are, and divide by the size of the whole.",
          narrows="term_scaled"),

    # The backward
    Cause("own_share_only", "reduction", SEQUENCE, "own_share_only",
          "Each rank computes only a share of the gradient of {names}. The shares need a sum, and are averaged or "
          "left as they are.",
          "Reduce them with ReduceOp.SUM over the ranks that share the work, and do not divide."),
    Cause("own_slice", "backward", GATHER, "gather_unanswered rows_split",
          "The gather passes a gradient only to the rank's own rows (own slice), and the ranks are then averaged.",
          _USE_GATHER, narrows="own_share_only"),
    Cause("unseen_all_reduce", "backward", GATHER, "unseen_all_reduce rows_split",
          "The {call} works in place, and autograd does not see it. So its backward does not sum over ranks, and what "
          "passes through it gets too little gradient.",
          "Use torch.distributed._functional_collectives.all_reduce (torch.distributed.nn.functional.all_reduce in "
          "older releases), or reduce a detached copy if it is only for logging.",
          narrows="own_share_only"),
    Cause("gather_without_gradient", "backward", GATHER, "gather_unanswered same_loss",
          "The gather sends no gradient back, so each rank's rows get none from the other ranks' losses.",
          _USE_GATHER, unless="parts_fit scale_only unsynced parts_at_plain_operation term_scaled"),
    Cause("world_factor_inflates", "forward", GATHER, "some_follow_loss factor_is_world gather_unanswered",
          "The loss is multiplied by the world size to mend an own-slice gather, which inflates {names}: a learned "
          "temperature, say, that is used after the gather.",
          f"Drop the factor. {_USE_GATHER}", unless="loss_repeated"),
    Cause("loss_repeated", "forward", GRADCACHE, "some_follow_loss loss_repeated",
          "The whole batch's loss is backpropagated once for each piece, so {names}, which every piece uses in full, "
          "gets its gradient {factor} times. The other parameters are right.",
          "Let it take a gradient in one piece only, or divide that gradient alone. Leave the loss as it is."),
    Cause("backward_scales", "backward", PIPELINE, "backward_factor same_loss",
          "The forward is right, but the backward multiplies the gradient by {by} where it passes {line}.",
          "Pass the gradient on as it is. A factor that is meant for all parameters belongs in the loss, once.",
          unless="own_share_only factor_after_backward gather_unanswered unsynced term_scaled experts_not_averaged"),
    Cause("backward_sums_copies", "backward", SEQUENCE, "backward_sums_copies",
          "The backward of the call in {line} sums over ranks that all have the same gradient there, and so adds up "
          "{by} equal copies.",
          "Where all ranks go on with the same result, let the backward pass its gradient on without a sum.",
          narrows="backward_scales"),
    Cause("input_gradient_not_summed", "backward", SEQUENCE, "partial_gradient same_loss",
          "The ranks split the work in {line}, so each gets only a share of an input's gradient. Nothing sums the "
          "shares.",
          "All-reduce (SUM) the gradient of that input, as torch's ColwiseParallel does.",
          unless="rows_split"),
    Cause("graph_cut", "backward", GATHER, "no_gradient_flows same_loss",
          "The loss has the right value, but on the ranks no gradient flows from it to these parameters.",
          "Look for a detach, a no_grad, or a collective that is not differentiable, between them and the loss.",
          unless="gather_unanswered"),
    Cause("chunks_without_backward", "backward", GRADCACHE, "forwards_unreached",
          "Some chunks are never backpropagated: a backward reaches only {reached} of {forwards}.",
          "Call backward for every chunk, inside the loop, or add their losses up first.",
          unless="parts_fit step_skipped"),
    Cause("microbatches_lost", "backward", SCALING, "early_microbatches_lost",
          "The gradients are reset or overwritten between microbatches, so the earlier ones are lost.",
          "Zero the gradients once a step, before the first microbatch, and add to them after that.",
          unless="step_skipped"),
    Cause("stale_gradient", "backward", CLINIC, "stale_gradient",
          "The gradients of the step before were not cleared on the ranks.",
          "Zero them, and any buffer that they are kept in, after every step."),

    # The reduction
    Cause("not_reduced", "reduction", SCALING, "reduction_missing",
          "Nothing {reduces} these gradients over all the ranks that hold a copy.",
          "All-reduce them with torch.distributed.all_reduce before the step{how}.",
          unless="untied reduced_after_clipping partial_gradient loss_scales_differ step_skipped"),
    Cause("ddp_bypassed", "reduction", CLINIC, "ddp_bypassed",
          "The forward was called on the inner module, so DDP never armed its all-reduce.",
          "Call the DDP wrapper itself, not the module in it or one of its methods.",
          narrows="not_reduced"),
    Cause("ddp_no_sync", "reduction", SCALING, "ddp_no_sync",
          "The last forward also ran under no_sync(), or with require_backward_grad_sync false, so DDP reduced "
          "nothing.",
          "Run the last forward and its backward with DDP's synchronisation on.",
          narrows="not_reduced"),
    Cause("ddp_unregistered", "reduction", CLINIC, "ddp_unregistered",
          "These parameters were frozen when DDP was built, so it does not reduce them.",
          "Wrap the model again after you unfreeze them.",
          narrows="not_reduced"),
    Cause("ddp_stalled", "reduction", PIPELINE, "ddp_stalled",
          "DDP still waits for {unused}, which got no gradient, so its all-reduce never finished.",
          "Pass find_unused_parameters=True, or freeze the unused parameters before you wrap the model.",
          narrows="not_reduced"),
    Cause("outside_ddp", "reduction", GRADCACHE, "outside_ddp",
          "These parameters are outside DDP, and nothing {reduces} their gradients.",
          "Put them in the model before you wrap it, or all-reduce their gradients yourself{how}.",
          narrows="not_reduced"),
    Cause("later_backward", "reduction", CLINIC, "later_backward",
          "DDP's all-reduce ran, but a later backward adds to these gradients on each rank, and is not reduced.",
          "Run every backward before the one that DDP reduces, or add the losses up and call backward once.",
          narrows="not_reduced"),
    Cause("group_too_small", "reduction", SEQUENCE, "group_too_small",
          "{reducer} reduces these gradients over {group} only, and leaves out other ranks that hold a copy.",
          "Give it the group of all those ranks, such as data- and sequence-parallel ranks together, or all-reduce "
          "the gradients over the others too{how}.",
          narrows="not_reduced"),
    Cause("tied_copies", "reduction", PIPELINE, "tied_across_stages",
          "This weight is tied, and its copies are on different stages. Nothing sums their gradients.",
          "All-reduce the gradient over the stages that hold a copy{how}.",
          narrows="not_reduced"),
    Cause("untied", "reduction", PIPELINE, "untied",
          "The parameters {names} are one tied weight on 1 rank, but separate tensors on the ranks, so each gets only "
          "its own part of the gradient.",
          "Tie them again after whatever replaces parameters, such as to_empty(), and before you shard or wrap."),
    Cause("uneven_use", "reduction", PIPELINE, "uneven_use backward_right",
          "The ranks use different parameters: {uses}. The reduction expects the same ones from every rank.",
          "Run every branch on every rank, if need be on no rows or with a weight of 0, so that each has a gradient.",
          unless="reduction_missing factor_after_backward untied"),
    Cause("shards_reduced_together", "reduction", SEQUENCE, "shards_get_one_gradient backward_right",
          "The gradients are reduced over ranks that hold different shards or experts, which so get one and the same.",
          "Reduce each of these parameters only over the ranks that hold a copy of it."),
    Cause("ranks_lost", "reduction", CLINIC, "ranks_lost",
          "The reduction leaves out some ranks' gradients, as a broadcast does.",
          "All-reduce the gradients over all ranks that hold these parameters.",
          unless="step_skipped untied"),
    Cause("reduced_every_microbatch", "reduction", SCALING, "accumulated_is_rescaled",
          "What has accumulated so far is multiplied by {ratio} with every further microbatch: it is summed over ranks "
          "or divided after each of them.",
          "Reduce and divide the gradients once, after the last microbatch.",
          unless="clipped_between_backwards"),
    Cause("scaled_after_backward", "reduction", SCALING, "factor_after_backward",
          "The gradients of {names} are reduced or scaled after the backward, and come out {factor} times the single "
          "process's.",
          "Check whether the reduction sums or averages, and the count or the norm that they are divided by.",
          unless="clip_norms_differ norms_of_shards norm_counts_replicas clipped_while_scaled loss_scales_differ"),
    Cause("summed_not_averaged", "reduction", SCALING, "factor_is_replicas",
          "The gradients of {names} are summed over ranks, not averaged.",
          "Use ReduceOp.AVG, or divide them by {factor}.",
          narrows="scaled_after_backward", unless="single_rescales"),
    Cause("averaged_twice", "reduction", SCALING, "factor_is_one_over_replicas",
          "The gradients of {names} are averaged over ranks, and then divided by the number of ranks again.",
          "Drop one of the two divisions. DDP and FSDP average by themselves.",
          narrows="scaled_after_backward", unless="single_rescales factor_is_one_over_microbatches"),
    Cause("scaled_by_rank", "reduction", SCALING, "scaled_by_rank",
          "After the reduction, each rank scales the gradient by a number of its own{which}.",
          "All-reduce that count or norm first, so that all ranks use the same number.",
          unless="clip_norms_differ norms_of_shards loss_scales_differ"),
    Cause("experts_not_averaged", "reduction", SCALING, "experts_not_averaged",
          "The ranks divide {names} among them, and each part collects the gradient of every rank's loss. The other "
          "parameters' gradients are averaged over all ranks, and these are not.",
          "Divide these gradients alone by {factor}."),

    # Clipping
    Cause("clipped_while_scaled", "clipping", CLINIC, "clipped_while_scaled",
          "The gradients are clipped before they are unscaled, so the threshold is divided by the loss scale.",
          "Call scaler.unscale_(optimizer) before you clip."),
    Cause("clipped_between_backwards", "clipping", SCALING, "clipped_between_backwards",
          "The gradient is clipped between microbatches, before it is complete.",
          "Clip once, after the last backward."),
    Cause("clipped_before_reduction", "clipping", PIPELINE, "reduced_after_clipping",
          "Each rank clips its own gradient before the reduction.",
          "Reduce the gradients first, and then clip."),
    Cause("clipped_by_shard", "clipping", PIPELINE, "norms_of_shards",
          "Each rank clips by the norm of its own shard or stage, not by the global norm.",
          "Take the norm over all shards. torch.nn.utils.clip_grad_norm_ does for DTensors, and FSDP1 has a method of "
          "that name. Otherwise all-reduce the squared norm, and call torch.nn.utils.clip_grads_with_norm_."),
    Cause("other_clipping_norm", "clipping", PIPELINE, "clip_norms_differ",
          "The gradients are right until they are clipped, but the norm that the ranks clip by is not that of the "
          "whole gradient.",
          "Take the norm over all parameters, and count each of them once.",
          unless="norms_of_shards norm_counts_replicas clipped_while_scaled"),
    Cause("norm_counts_replicas", "clipping", PIPELINE, "norm_counts_replicas",
          "The clipping norm is summed over ranks, and counts the replicated parameters once for each rank.",
          "Sum only the sharded parameters' squares over ranks, and add the replicated ones' once."),

    # The update
    Cause("step_skipped", "update", CLINIC, "step_skipped",
          "{who} left out the step for a batch on which {others} stepped, so the decision to skip depends on the "
          "split.",
          "Take it from all ranks' rows: all-reduce the flag with ReduceOp.MAX, or the number that it is based on.",
          unless="loss_scales_differ"),
    Cause("own_loss_scales", "update", CLINIC, "loss_scales_differ",
          "Each rank's GradScaler goes by its own overflows, so the ranks no longer use the same loss scale.",
          "Use torch's ShardedGradScaler, or all-reduce the overflow flag before the scaler's step and its update."),
    Cause("summed_in_update", "update", SCALING, "update_times_world summed_in_update",
          "The gradients are summed over ranks, not averaged, as the update is made.",
          "Use ReduceOp.AVG, or divide by the world size."),
    Cause("rate_times_world", "update", CLINIC, "rate_times_world",
          "The learning rate is multiplied by the world size, directly or through its schedule, although the global "
          "batch is the same.",
          "Scale it by the global batch size, or pass --gradients-only if this is on purpose."),
    Cause("schedule_follows_split", "update", CLINIC, "rate_leaves_single agreed_before",
          "Both runs start with the same learning rate, but its schedule depends on the number of ranks.",
          "Count the schedule in optimizer steps or in global samples, and give it only numbers of the whole batch."),
    Cause("schedules_part", "update", CLINIC, "rates_apart agreed_before",
          "The ranks start with one learning rate, but their schedules part: some do not step or load theirs, or step "
          "it on a number of their own.",
          "Step the scheduler on every rank, with the same numbers. All-reduce a validation loss before it is used."),
    Cause("own_optimizer_states", "update", CLINIC, "states_apart optimizer_loaded_unevenly",
          "Only {ranks} loaded the optimizer's state, so the ranks' optimizers start from different states.",
          "Call optimizer.load_state_dict on every rank. DDP broadcasts only the model's state."),
    Cause("optimizer_sees_shards", "update", PIPELINE, "other_update optimizer_not_elementwise sharded",
          "The optimizer's step depends on how the tensor is sharded. What it should take from the whole, such as a "
          "norm, a shape or an orthogonal factor, it takes from each rank's shard.",
          "Use DTensor's full_tensor(), or gather the whole tensor, for that part of the step.",
          unless="summed_in_update"),
    Cause("own_buffers", "update", CLINIC, "buffers_apart",
          "Each rank updates these buffers with values of its own, and nothing combines those of all ranks. DDP only "
          "overwrites the other ranks' buffers with rank 0's.",
          "All-reduce the batch's statistics over all replicas before they go into the buffers."),
]
# fmt: on
CAUSES = {cause.id: cause for cause in _ROWS}
