"""The state dicts of real models, filled with random values."""

import numpy as np

Shapes = dict[str, tuple[int, ...]]


def get_resnet18_shapes() -> Shapes:
    shapes: Shapes = {"fc.weight": (1000, 512), "fc.bias": (1000,)}

    def add_convolution(name: str, out_channels: int, in_channels: int, kernel_size: int) -> None:
        shapes[f"{name}.weight"] = (out_channels, in_channels, kernel_size, kernel_size)
        shapes[f"{name}.norm.counter"] = ()
        shapes.update({f"{name}.norm.{part}": (out_channels,) for part in ("weight", "bias", "mean", "variance")})

    add_convolution("stem", 64, 3, 7)
    for in_channels, width in ((64, 64), (64, 128), (128, 256), (256, 512)):
        for index in range(4):
            add_convolution(f"{width}.{index}", width, width if index else in_channels, 3)
        if in_channels != width:
            add_convolution(f"{width}.shortcut", width, in_channels, 1)
    return shapes


def get_gpt2_shapes(width: int = 768) -> Shapes:
    shapes: Shapes = {
        "tokens": (50257, width),
        "positions": (1024, width),
        "norm.weight": (width,),
        "norm.bias": (width,),
    }
    layers = {"qkv": (width, 3 * width), "out": (width, width), "up": (width, 4 * width), "down": (4 * width, width)}
    for block in range(12):
        for name, shape in (layers | {"norm1": (width,), "norm2": (width,)}).items():
            shapes |= {f"{block}.{name}.weight": shape, f"{block}.{name}.bias": shape[-1:]}
    return shapes


def create_state_dict(shapes: Shapes) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    return {
        name: np.array(1000) if name.endswith("counter") else rng.random(shape, np.float32)
        for name, shape in shapes.items()
    }
