"""Conformal test martingales: p-values, betting functions, and alarm rules."""

from conformalize.martingales.base import CompositeMartingale, Martingale
from conformalize.martingales.bets import Bets, DriftingStepBets, EpsilonBets, StepBets
from conformalize.martingales.classic import PluginMartingale, SimpleJumper, SleeperDrifter, SleeperStayer
from conformalize.martingales.default import ChangeMixture, default_martingale
from conformalize.martingales.markov import (
    BayesKelly,
    LowerBenchmark,
    RProcess,
    SimplifiedBayesKelly,
    UpperBenchmark,
    bayes_kelly_mixture,
)
from conformalize.martingales.p_values import semi_online_p_values
from conformalize.martingales.rules import Cusum, ShiryaevRoberts

__all__ = [
    "BayesKelly",
    "Bets",
    "ChangeMixture",
    "CompositeMartingale",
    "Cusum",
    "DriftingStepBets",
    "EpsilonBets",
    "LowerBenchmark",
    "Martingale",
    "PluginMartingale",
    "RProcess",
    "ShiryaevRoberts",
    "SimpleJumper",
    "SimplifiedBayesKelly",
    "SleeperDrifter",
    "SleeperStayer",
    "StepBets",
    "UpperBenchmark",
    "bayes_kelly_mixture",
    "default_martingale",
    "semi_online_p_values",
]
