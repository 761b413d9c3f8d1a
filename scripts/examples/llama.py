"""A Llama at full size, with random weights. It knows nothing of mc2emu.

llama.py generate    70B, tensor parallel: a prompt of 2,048 tokens, and three new ones
llama.py train       8B, FSDP2 and AdamW: one step on 4,096 tokens for each rank
"""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.profiler import record_function
from transformers import LlamaConfig, LlamaForCausalLM


def llama(width: int, hidden: int, layers: int) -> LlamaForCausalLM:
    heads = {"num_attention_heads": width // 128, "num_key_value_heads": 8}
    sizes = {"hidden_size": width, "intermediate_size": hidden, "num_hidden_layers": layers}
    sizes |= {"vocab_size": 128256, "max_position_embeddings": 8192}
    with torch.device("meta"):
        return LlamaForCausalLM(LlamaConfig(**sizes, **heads))


def generate() -> None:
    model = llama(8192, 28672, 80).bfloat16().eval()
    plan = {f"self_attn.{x}_proj": ColwiseParallel() for x in "qkv"}
    plan |= {f"mlp.{x}_proj": ColwiseParallel() for x in ("gate", "up")}
    plan |= {"self_attn.o_proj": RowwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    mesh = init_device_mesh("npu", (dist.get_world_size(),))
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan, src_data_rank=None)
    model.to_empty(device="npu").init_weights()
    with record_function("step"):
        model.generate(torch.randint(1000, (1, 2048)).npu(), max_new_tokens=3, do_sample=False)


def train() -> None:
    model = llama(4096, 14336, 32)
    for part in *model.model.layers, model:
        fully_shard(part, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    model.to_empty(device="npu").init_weights()
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.randint(1000, (1, 4096)).npu()
    with record_function("step"):
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()


if __name__ == "__main__":
    torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("hccl")
    {"generate": generate, "train": train}[sys.argv[1]]()
    dist.destroy_process_group()
