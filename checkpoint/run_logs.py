from checkpoint.run_folder import read_metrics, whole_lines

__all__ = ["read_metrics", "whole_lines"]
