"""Linear and convolution layers that compute on their active weights only."""
