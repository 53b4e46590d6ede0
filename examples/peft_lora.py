"""Fine-tunes a LoRA on a quantised language model with PEFT, then runs it in halfbyte's own engine.

python examples/peft_lora.py MODEL --text FILE -o adapter
torchrun --nproc-per-node 2 examples/peft_lora.py MODEL --text FILE -o adapter
"""

import argparse
import os
from pathlib import Path

import peft
import torch
import torch.distributed as distributed
import transformers

import halfbyte
import halfbyte.torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("--text", type=Path, required=True, help="its last tenth is held out")
parser.add_argument("-o", "--output", required=True)
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--tokens", type=int, default=128, help="for each step and rank")
args = parser.parse_args()

rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
model = trained = peft.get_peft_model(halfbyte.torch.load(args.model, device=device), lora)
if ranks > 1:
    distributed.init_process_group("gloo" if device == "cpu" else "nccl")
    trained = torch.nn.parallel.DistributedDataParallel(model)

ids = transformers.AutoTokenizer.from_pretrained(args.model)(args.text.read_text(), return_tensors="pt").input_ids[0]
windows = ids.unfold(0, args.tokens, args.tokens).to(device)
training, held_out = windows.tensor_split([len(windows) * 9 // 10])


@torch.no_grad()
def report(when: str) -> None:
    if rank == 0:
        loss = sum(model.eval()(window, labels=window).loss for window in held_out.split(1)) / len(held_out)
        print(f"held-out loss {when} {loss:.4f}", flush=True)


report("before")
optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-3)
order = torch.randperm(len(training))
for step in range(args.steps):
    window = training[order[(step * ranks + rank) % len(order)]][None]
    trained.train()(window, labels=window).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
report("after")

if rank == 0:
    model.save_pretrained(args.output)
    with torch.no_grad():
        expected = model.eval()(held_out[:1]).logits[0].float().cpu()
    native = halfbyte.load(args.model, lora=args.output, device=device, precision="w4a16").logits(held_out[0].tolist())
    print(f"native logits differ by {(torch.from_numpy(native) - expected).norm() / expected.norm():.1e}")
if ranks > 1:
    distributed.destroy_process_group()
