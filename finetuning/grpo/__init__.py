"""Learning from rewards with GRPO (Shao et al. 2024). Start at method.py."""
