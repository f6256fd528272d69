"""A mixture of experts whose experts are divided between ranks."""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from samegrad.kernels._common.autocast import autocast_dtype, outside_autocast
from samegrad.kernels._common.exchange import digest, one_verdict
from samegrad.kernels._common.groups import is_sharded, rank_in, ranks_of, size_of
from samegrad.kernels._common.ownership import EXPERT_MARK, fingerprints, stage_groups
from samegrad.kernels._common.torch_internals import FSDP2, is_a, is_managed_by_fsdp, uncompiled
from samegrad.kernels.experts.core import Experts, dispatch, draw_weight

_OTHER_CALLS = (
    "All ranks must call the same layer with the same dtype, autocast and requires_grad. "
    "That includes a rank without tokens, since it still takes part in the backward."
)
_OTHER_ROUTERS = (
    "The ranks' routers differ. Seed all ranks alike before you build the model, and average the gradients "
    "with reduce_moe_gradients: all but the experts' must be averaged over dp and ep both."
)


class Mixture(NamedTuple):
    """What a `MixtureOfExperts` returns."""

    output: torch.Tensor  # of the input's shape
    balance_loss: torch.Tensor  # this rank's term; the mean over ranks is the whole batch's loss
    load: torch.Tensor  # (experts,), how many tokens of all ranks each expert got


class MixtureOfExperts(nn.Module):
    """Sends each token to the `top_k` experts that a router scores highest, and adds up their weighted results.

    No token is dropped. Each rank passes its own tokens, (..., width), of which it may have none, and gets a
    `Mixture`. The forward and the backward are collectives over all ranks, or a pipeline stage's replicas. After the
    backward, call `reduce_moe_gradients`: the gradient is then that of the mean of the ranks' losses.

    The balance loss is that of Switch Transformers (Fedus et al., 2021) with the counts of all ranks (Qiu et al.,
    2025): `experts * sum(share of the choices * mean probability)`. It is 1 when the load is even.

    Args:
        width: The width of a token.
        hidden: The inner width of an expert, which is a gated MLP with SiLU.
        experts: How many there are in all. The ep size must divide it.
        top_k: How many experts each token goes to.
        mesh: A DeviceMesh over all ranks, with the dimensions "dp" and "ep". The experts are divided along "ep", and
            copied along "dp". With None, every rank has all of them. One seed gives the same weights on any mesh.
        normalize: Whether the chosen experts' probabilities are divided by their sum, as in Mixtral.

    Raises:
        ValueError: On all ranks, if the arguments do not fit the mesh. The forward raises it if the ranks' inputs do
            not fit, if their routers differ, or if a wrapper has taken the experts for replicas.
    """

    makes_collectives = True  # other kernels look for this

    def __init__(
        self, width: int, hidden: int, experts: int, top_k: int = 2, mesh: Any = None, *, normalize: bool = False
    ) -> None:
        super().__init__()
        self.width, self.top_k, self.normalize, self.mesh = width, top_k, normalize, mesh
        sizes = {"width": width, "hidden": hidden, "experts": experts, "top_k": top_k}
        with one_verdict(None) as call:
            _check_arguments(sizes, mesh, normalize)
            self._settings = digest([sizes, bool(normalize), None if mesh is None else mesh.mesh.tolist()])
            call.alike(self._settings, "All ranks must build the MixtureOfExperts with the same arguments.")
            self.router = nn.Parameter(draw_weight(experts, width))
            states = call.share(own_state := torch.get_rng_state())
        # No wrapper broadcasts the experts, so every rank draws them from the first rank's random state.
        generator = torch.default_generator if own_state.equal(states[0]) else torch.Generator().set_state(states[0])
        self.experts = Experts(width, hidden, experts, None if mesh is None else mesh["ep"], generator)
        self.is_divided = self.experts.ranks > 1  # an adapter that wraps the experts would hide their attributes
        if self.is_divided:
            _watch_optimizers()
        if mesh is not None:
            self.to(mesh.device_type)

    @uncompiled
    def forward(self, tokens: torch.Tensor) -> Mixture:
        group = stage_groups[self]() if self in stage_groups else None  # outside a pipeline, all ranks
        with one_verdict(group) as call:
            call.alike(self._describe_call(tokens), _OTHER_CALLS)
            rows = tokens.reshape(-1, self.width)
            probabilities = self._route(rows)  # (tokens, experts)
            gates, choices = probabilities.topk(self.top_k, dim=-1)  # (tokens, top_k)
            call.alike(fingerprints([self.router]), _OTHER_ROUTERS)
            by_rank = call.share(choices.flatten().bincount(minlength=len(self.router)).tolist())
        counts = torch.tensor(by_rank, device="cpu")  # (ranks, experts)
        if self.normalize:
            gates = gates / gates.sum(dim=-1, keepdim=True)

        if not self.is_divided:
            results = dispatch(self.experts, rows, choices, counts[[rank_in(group)]], 0, None)  # (tokens, top_k, width)
        else:
            ep = self.mesh.get_group("ep")
            results = dispatch(self.experts, rows, choices, counts[ranks_of(ep)], rank_in(ep), ep)
        weighted = (results * gates[..., None]).view(*tokens.shape[:-1], self.top_k, self.width)
        output = weighted.sum(dim=-2).to(results.dtype)

        # The counts have no gradient, so with those of all ranks the loss is a plain sum over tokens.
        load, all_tokens = counts.sum(dim=0).to(rows.device), max(int(counts.sum()) // self.top_k, 1)
        share_of_choices = load.to(probabilities.dtype) / (all_tokens * self.top_k)
        part_of_mean = probabilities.sum(dim=0) * (len(counts) / all_tokens)
        return Mixture(output, len(load) * (share_of_choices * part_of_mean).sum(), load)

    def _route(self, rows: torch.Tensor) -> torch.Tensor:
        """In float32 at least, because in 16 bits rounding would decide between close experts."""
        dtype = torch.promote_types(self.router.dtype, torch.float32)
        with outside_autocast(rows):
            return F.linear(rows.to(dtype), self.router.to(dtype)).softmax(dim=-1)

    def _describe_call(self, tokens: torch.Tensor) -> object:
        """Check the tokens, and give what is equal on ranks that will send alike, now and in the backward."""
        if tokens.ndim == 0 or tokens.shape[-1] != self.width:
            raise ValueError(f"Expected tokens of shape (..., {self.width}), not {tuple(tokens.shape)}.")
        if tokens.device != self.router.device or autocast_dtype(tokens) != autocast_dtype(self.router):
            raise ValueError(
                f"The tokens are {tokens.dtype} on {tokens.device}, but the layer is {self.router.dtype} on "
                f"{self.router.device}."
            )
        if self.is_divided and not hasattr(self.experts, "gate"):
            raise ValueError("Divided experts cannot take an adapter. Adapt other layers, or build with mesh=None.")
        if self.is_divided and not is_a(self.experts, FSDP2):
            weights = (self.experts.gate, self.experts.up, self.experts.down)
            if is_managed_by_fsdp(self.experts) or not all(map(is_sharded, weights)):
                raise ValueError(
                    "A wrapper holds the experts together with other parameters, but only they must be reduced over dp "
                    'alone. Call fully_shard(layer.experts, mesh=mesh["dp"]) first, then shard the rest over all ranks.'
                )
        trained = [torch.is_grad_enabled() and each.requires_grad for each in (tokens, *self.parameters())]
        return self._settings, trained, tokens.dtype, autocast_dtype(tokens)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_refuse_adafactor)


def _refuse_adafactor(optimizer: torch.optim.Optimizer, *_: object) -> None:
    groups = optimizer.param_groups if isinstance(optimizer, torch.optim.Adafactor) else ()
    if any(hasattr(each, EXPERT_MARK) and each.grad is not None for group in groups for each in group["params"]):
        raise ValueError(
            "torch's Adafactor takes the norm of one rank's experts for that of all, so its update would be wrong. "
            "Give divided experts to another optimizer, or build them with mesh=None."
        )


def _check_arguments(sizes: dict[str, int], mesh: Any, normalize: bool) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"{name} must be a positive whole number, not {size!r}.")
    if sizes["top_k"] > sizes["experts"]:
        raise ValueError(f"A token cannot go to {sizes['top_k']} of {sizes['experts']} experts.")
    if normalize and sizes["top_k"] == 1:
        raise ValueError("With top_k=1, normalize=True makes every weight 1, so the router would get no gradient.")
    if mesh is None:
        return
    if sorted(getattr(mesh, "mesh_dim_names", None) or ()) != ["dp", "ep"] or mesh.size() != size_of(None):
        raise ValueError(f'mesh must be a DeviceMesh over all ranks with the dimensions "dp" and "ep", not {mesh!r}.')
    members = mesh["ep"].mesh.tolist()
    if members != sorted(members):  # a process group numbers its ranks in ascending order, whatever the mesh says
        raise ValueError(f'The ranks along "ep" must be in ascending order, not {members}.')
    if sizes["experts"] % len(members):
        raise ValueError(f"{sizes['experts']} experts cannot be divided equally between {len(members)} ranks.")
