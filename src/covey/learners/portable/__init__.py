"""One learner for every library but PyTorch. A library supplies its modules and their gradients."""
