"""Quantises a model to NVFP4 with llm-compressor's defaults: to nearest, or by GPTQ on the tokens of a halfbyte report.

It needs only llm-compressor, whose versions of torch and transformers may want an environment of their own.
"""

import argparse
import json
from pathlib import Path

import torch
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("output")
    parser.add_argument("--report", type=Path, help="of `halfbyte convert --calibrate --json`")
    args = parser.parse_args()

    # In f32, which is more exact than bf16 and far faster on most CPUs.
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    scheme = {"targets": "Linear", "scheme": "NVFP4A16", "ignore": ["lm_head"]}
    if args.report:
        rows = json.loads(args.report.read_text("utf-8"))["calibration"]["token_ids"]
        samples = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in map(torch.tensor, rows)]
        loader = torch.utils.data.DataLoader(samples)
        oneshot(model=model, processor=tokenizer, dataset=loader, recipe=GPTQModifier(**scheme))
    else:
        oneshot(model=model, processor=tokenizer, recipe=QuantizationModifier(**scheme))
    model.save_pretrained(args.output, save_compressed=True)


if __name__ == "__main__":
    main()
