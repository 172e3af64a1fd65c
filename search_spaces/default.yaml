# What the search tries for each key that the job leaves free. A key that is absent here takes
# every legal value.
version: 1
accelerator:
  pp_virtual_stages: [1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24]
idle_share: 0.5  # of the nodes, at most
