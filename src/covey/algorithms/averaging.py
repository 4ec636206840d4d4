"""FedAvg, and its variants that change only the client's loss or the server's step."""

from covey.core.local import Local
from covey.core.plan import Plan
from covey.parts import Adagrad, Adam, Momentum, Proximal, Rounds, Yogi


def fedavg(local: Local, *, per_round: int) -> Plan:
    """The weighted mean of the clients' models (McMahan et al., AISTATS 2017)."""
    return Plan(Rounds(per_round), local)


def fedprox(local: Local, *, per_round: int, mu: float = 0.01) -> Plan:
    """FedAvg with a pull toward the global model (Li et al., MLSys 2020)."""
    return Plan(Rounds(per_round), local, rules=[Proximal(mu)])


def fedavgm(local: Local, *, per_round: int, server_momentum: float = 0.7) -> Plan:
    """FedAvg with momentum at the server (Hsu et al., 2019)."""
    return Plan(Rounds(per_round), local, optimizer=Momentum(momentum=server_momentum))


def fedadam(
    local: Local, *, per_round: int, beta1: float = 0.9, beta2: float = 0.99, tau: float = 1e-3
) -> Plan:
    """Adam at the server (Reddi et al., ICLR 2021)."""
    return Plan(Rounds(per_round), local, optimizer=Adam(beta1=beta1, beta2=beta2, tau=tau))


def fedyogi(
    local: Local, *, per_round: int, beta1: float = 0.9, beta2: float = 0.99, tau: float = 1e-3
) -> Plan:
    """Yogi at the server (Reddi et al., ICLR 2021)."""
    return Plan(Rounds(per_round), local, optimizer=Yogi(beta1=beta1, beta2=beta2, tau=tau))


def fedadagrad(local: Local, *, per_round: int, beta1: float = 0.0, tau: float = 1e-3) -> Plan:
    """Adagrad at the server (Reddi et al., ICLR 2021)."""
    return Plan(Rounds(per_round), local, optimizer=Adagrad(beta1=beta1, tau=tau))
