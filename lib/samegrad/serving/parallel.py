"""Tensor parallelism for a Llama-style model, on torch's DTensor."""

from typing import Any

_BY_OUTPUT = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
_BY_INPUT = ("self_attn.o_proj", "mlp.down_proj")


def parallelize(model: Any, mesh: Any) -> None:
    """Each rank keeps some heads and some of the MLP. Embeddings and norms stay whole."""
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    config = model.config
    if config.model_type not in ("llama", "mistral", "qwen2", "qwen3"):
        raise ValueError(f"Tensor parallelism is for Llama, Mistral and Qwen models, not for {config.model_type}.")
    for field in ("num_attention_heads", "num_key_value_heads", "intermediate_size"):
        if getattr(config, field) % mesh.size():
            raise ValueError(f"{field} is {getattr(config, field)}, which does not divide over {mesh.size()} ranks.")
    for layer in model.model.layers:
        plan: Any = {
            name: ColwiseParallel() if name in _BY_OUTPUT else RowwiseParallel() for name in _BY_OUTPUT + _BY_INPUT
        }
        parallelize_module(layer, mesh, plan, src_data_rank=None)
