"""Learning from rewards with GRPO (Shao et al. 2024). Only a run with a `grpo` section imports this package.

rewards.py    the table of rewards, to which a fork adds its own
rollouts.py   sampling groups of replies and rewarding them, over all ranks
loss.py       advantages, and the policy-gradient loss
step.py       what the trainer calls, in place of its usual step and evaluator
"""
