"""The gradient of a convolution's weights on the clusters."""
