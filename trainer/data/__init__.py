"""Sources of images, their decoding and cache, and the order in which training sees them."""
