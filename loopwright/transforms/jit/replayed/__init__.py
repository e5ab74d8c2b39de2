"""The replayed tier: a dry run proves a function pure, and later calls skip its Python."""
