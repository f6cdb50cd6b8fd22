"""The parameter shapes of well-known models."""

from collections.abc import Callable

type Shapes = list[tuple[int, ...]]

IMAGENET_CLASS_COUNT = 1000


def _make_norm_shapes(width: int) -> Shapes:
    return [(width,), (width,)]


def _make_conv_shapes(out_channels: int, in_channels: int, kernel_size: int) -> Shapes:
    """Return the shapes of a convolution without bias, followed by a batch norm."""
    return [(out_channels, in_channels, kernel_size, kernel_size), *_make_norm_shapes(out_channels)]


def _make_linear_shapes(out_features: int, in_features: int) -> Shapes:
    return [(out_features, in_features), (out_features,)]


def _make_feed_forward_shapes(width: int) -> Shapes:
    return _make_linear_shapes(4 * width, width) + _make_linear_shapes(width, 4 * width)


def make_resnet50_shapes() -> Shapes:
    shapes, in_channels = _make_conv_shapes(64, 3, 7), 64
    for width, block_count in ((64, 3), (128, 4), (256, 6), (512, 3)):
        out_channels = 4 * width
        for block_index in range(block_count):
            shapes += _make_conv_shapes(width, in_channels, 1)
            shapes += _make_conv_shapes(width, width, 3)
            shapes += _make_conv_shapes(out_channels, width, 1)
            if block_index == 0:  # the projection shortcut
                shapes += _make_conv_shapes(out_channels, in_channels, 1)
            in_channels = out_channels
    return shapes + _make_linear_shapes(IMAGENET_CLASS_COUNT, in_channels)


def make_mobilenet_v2_shapes() -> Shapes:
    shapes = _make_conv_shapes(32, 3, 3) + _make_conv_shapes(32, 1, 3) + _make_conv_shapes(16, 32, 1)
    in_channels = 16
    for out_channels, block_count in ((24, 2), (32, 3), (64, 4), (96, 3), (160, 3), (320, 1)):
        for _ in range(block_count):
            expanded_channels = 6 * in_channels
            shapes += _make_conv_shapes(expanded_channels, in_channels, 1)
            shapes += _make_conv_shapes(expanded_channels, 1, 3)
            shapes += _make_conv_shapes(out_channels, expanded_channels, 1)
            in_channels = out_channels
    return shapes + _make_conv_shapes(1280, in_channels, 1) + _make_linear_shapes(IMAGENET_CLASS_COUNT, 1280)


def make_gpt2_shapes() -> Shapes:
    width, layer_count, vocab_size, context_length = 768, 12, 50257, 1024
    norm = _make_norm_shapes(width)
    attention = [(width, 3 * width), (3 * width,), (width, width), (width,)]
    feed_forward = [(width, 4 * width), (4 * width,), (4 * width, width), (width,)]
    layer = norm + attention + norm + feed_forward
    return [(vocab_size, width), (context_length, width), *layer * layer_count, *norm]


def make_vit_b16_shapes() -> Shapes:
    width, layer_count, patch_size, token_count = 768, 12, 16, 197
    norm = _make_norm_shapes(width)
    embeddings = [(1, 1, width), (width, 3, patch_size, patch_size), (width,), (1, token_count, width)]
    attention = _make_linear_shapes(3 * width, width) + _make_linear_shapes(width, width)
    layer = norm + attention + norm + _make_feed_forward_shapes(width)
    return [*embeddings, *layer * layer_count, *norm, *_make_linear_shapes(IMAGENET_CLASS_COUNT, width)]


def make_moe_shapes() -> Shapes:
    """Return the shapes of a small BERT whose feed-forward layers are mixtures of experts."""
    width, layer_count, expert_count, vocab_size, context_length = 256, 6, 16, 30522, 512
    norm, router = _make_norm_shapes(width), (expert_count, width)
    attention = _make_linear_shapes(width, width) * 4
    layer = [*attention, *norm, router, *_make_feed_forward_shapes(width) * expert_count, *norm]
    return [(vocab_size, width), (context_length, width), (2, width), *norm, *layer * layer_count]


def make_llama_shapes() -> Shapes:
    """Return the shapes of Llama 3.2 1B."""
    width, hidden_width, key_value_width, layer_count, vocab_size = 2048, 8192, 512, 16, 128256
    attention = [(width, width), (key_value_width, width), (key_value_width, width), (width, width)]
    feed_forward = [(hidden_width, width), (hidden_width, width), (width, hidden_width)]
    layer = [*attention, *feed_forward, (width,), (width,)]
    return [(vocab_size, width), *layer * layer_count, (width,)]


def make_lora_shapes(rank: int = 16) -> Shapes:
    """Return the shapes of LoRA adapters on every linear layer of Llama 3.2 1B."""
    _embedding, *layer_shapes = make_llama_shapes()
    shapes: Shapes = []
    for out_features, in_features in (shape for shape in layer_shapes if len(shape) == 2):
        shapes += [(rank, in_features), (out_features, rank)]
    return shapes


def make_mlp_shapes() -> Shapes:
    return _make_linear_shapes(64, 8) + _make_linear_shapes(64, 64) + _make_linear_shapes(4, 64)


SHAPE_FACTORIES: dict[str, Callable[[], Shapes]] = {
    "resnet50": make_resnet50_shapes,
    "gpt2": make_gpt2_shapes,
    "llama-1b": make_llama_shapes,
    "lora": make_lora_shapes,
    "vit-b": make_vit_b16_shapes,
    "moe": make_moe_shapes,
    "mobilenet": make_mobilenet_v2_shapes,
    "mlp": make_mlp_shapes,
}
