"""A float16 weight must be packed like its float32 copy."""

import sys

import torch

if "fbgemm" in torch.backends.quantized.supported_engines:
    print("it is built with FBGEMM")
    sys.exit(77)

pack = torch.ops.quantized.embedding_bag_byte_prepack
# A small freed block may still hold its values. One of over 32 MiB is always unmapped.
for rows in (10, 100_000):
    weight = (torch.arange(rows * 128) % 251 - 125).reshape(rows, 128).half()
    if not torch.equal(pack(weight), pack(weight.float())):
        sys.exit(f"a float16 weight of {rows} x 128 is packed wrongly")
