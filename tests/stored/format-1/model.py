import torch


def tiny():
    """Its weights need no random numbers, which another PyTorch may draw differently."""
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh(), torch.nn.Linear(3, 3, bias=False))
    for number, weights in enumerate(model.parameters()):
        weights.data = torch.sin(torch.arange(weights.numel()) * 1.7 + number).view_as(weights) / 2
    return model
