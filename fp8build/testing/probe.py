"""Prints, as JSON, the GPU that the loaded torch can use, or why there is none."""

from __future__ import annotations

import json
import warnings


def probe() -> dict[str, str]:
    import torch

    if not torch.version.cuda:
        return {"no_gpu": "this PyTorch is built without CUDA"}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if not torch.cuda.is_available():
            cause = f" ({str(caught[0].message).splitlines()[0]})" if caught else ""
            return {"no_gpu": f"PyTorch sees no GPU{cause}"}
    name = torch.cuda.get_device_name()
    try:
        torch.ones(2, device="cuda").sum().item()
    except RuntimeError as error:
        return {"no_gpu": f"PyTorch cannot use the {name} ({str(error).splitlines()[0]})"}
    major, minor = torch.cuda.get_device_capability()
    return {"name": name, "capability": f"{major}.{minor}"}


if __name__ == "__main__":
    print(json.dumps(probe()))
