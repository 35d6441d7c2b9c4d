"""Chat tuning, LoRA and learning from rewards. Pretraining never loads this package."""
