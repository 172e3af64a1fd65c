"""Reading other trainers' configs into jobs, and writing a job's plan for them."""
