"""The paper's model in plain PyTorch, as the equations of Appendix A read.

It shares no code with the package. It is the tests' oracle and the benchmarks' baseline.
"""

from itertools import pairwise

import torch
from torch import nn


def mlp(*widths):
    layers = [nn.Linear(widths[0], widths[1])]
    for inputs, outputs in pairwise(widths[1:]):
        layers += [nn.ReLU(), nn.Linear(inputs, outputs)]
    return nn.Sequential(*layers)


class ReferenceModel(nn.Module):
    def __init__(self, properties=1):
        super().__init__()
        self.f_0 = nn.Linear(properties, 16)
        self.f_e, self.f_h, self.f_w = mlp(33, 16, 16), mlp(32, 16, 16), mlp(16, 16, 16)
        self.f_mu, self.f_kappa = mlp(16, 32, 32, 1), mlp(16, 32, 32, 1)

    def forward(self, p, r, i, j, k):
        """mu and kappa from properties p, and the offsets r = x_i - x_j of the edges i <- j."""
        h = self.f_0(p)  # Eq. 18
        d = r.norm(dim=1, keepdim=True)  # Eq. 20
        for layer in range(3):
            e = self.f_e(torch.cat([h[i], h[j], d], dim=1))  # Eq. 21
            if layer < 2:  # the last update would go unused
                m = torch.zeros_like(h).index_add(0, i, e)  # Eq. 22
                h = h + self.f_h(torch.cat([h, m], dim=1))  # Eq. 23
        w = self.f_w(e)  # Eq. 24
        theta = torch.atan2(r[:, 1], r[:, 0])  # Eq. 26
        r2 = d * torch.stack([torch.cos(2 * theta), torch.sin(2 * theta)], dim=1)  # Eq. 28
        z = h.new_zeros(len(h), 2, 16).index_add(0, i, r2[:, :, None] * w[:, None]) / k  # Eq. 25
        alpha = torch.atan2(z[:, 1], z[:, 0])  # Eq. 10
        return self.f_mu(alpha)[:, 0], self.f_kappa(alpha)[:, 0].clamp(-10, 3).exp()


def negative_log_likelihood(mu, kappa, theta):
    """Eqs. 9 and 13 for each galaxy, without the constant log 2 pi."""
    return torch.special.i0e(kappa).log() + kappa - kappa * torch.cos(theta - mu)
