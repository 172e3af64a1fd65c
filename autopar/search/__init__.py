"""The search over plans, as a resumable Optuna study."""
