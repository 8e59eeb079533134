"""The training kernels, in order of preference."""

from keysift.runtime.program import Kernel, in_torch
from keysift.training import eager
from keysift.training.job import AttentionGradients, Divergence, HeadSums, ScoreGradients

ATTENTION_GRADIENTS: list[Kernel[AttentionGradients]] = [in_torch(eager.attention_gradients)]
SCORE_GRADIENTS: list[Kernel[ScoreGradients]] = [in_torch(eager.score_gradients)]
HEAD_SUMS: list[Kernel[HeadSums]] = [in_torch(eager.head_sums)]
DIVERGENCE: list[Kernel[Divergence]] = [in_torch(eager.divergence)]
