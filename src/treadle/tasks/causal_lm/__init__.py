"""Next-token training."""

from treadle.tasks.causal_lm.task import CausalLM

__all__ = ["CausalLM"]
