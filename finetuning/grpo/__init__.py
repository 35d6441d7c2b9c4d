"""Learning from rewards with GRPO (Shao et al. 2024)."""
