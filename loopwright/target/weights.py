"""The sizes of weights at which a CPU's tactics change. Graph passes and schedules must agree."""

FEW_WEIGHTS = 4096  # below which a wide copy costs nothing that matters
STREAMED_BYTES = 256 << 10  # past which a model's weights come from memory
