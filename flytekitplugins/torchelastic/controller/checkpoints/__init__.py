"""The controller's side of checkpoints.

Start with `coordinator.py`, which hears the agents and joins the other parts. `assembly.py` makes one held checkpoint
of the nodes' copies, and `holdings.py` knows which node has which of its files. `uploads.py` has it stored.
`neighbours.py` has it copied to a second node, and `handover.py` moves it off a node that is leaving, both through
`fetches.py`. `flytekit_index.py` stands apart, and serves `current_context().checkpoint`.

Of the rest of `controller/`, this package uses only `job_state.py` and `state.py`. It may use the layers below.
"""
