"""gsplat's densification strategies: hooks around a trainer's backward pass."""

from renderkit.compat.gsplat.strategy.base import Strategy
from renderkit.compat.gsplat.strategy.default import DefaultStrategy
from renderkit.compat.gsplat.strategy.mcmc import MCMCStrategy

__all__ = ["DefaultStrategy", "MCMCStrategy", "Strategy"]
