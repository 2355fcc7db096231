"""The agent's side of checkpoints: its ranks' saves, and the node's copies of them.

Start with `node_saves.py`, through which every message about a save passes. It keeps count of the ranks with
`rank_saves.py`, and leaves all work on files to `copy_keeper.py`. `peer_server.py` serves those files to other nodes,
and `fetching.py` gets theirs.

This package may use `worker/` and the layers below that, and nothing of the rest of `agent/`.
"""
