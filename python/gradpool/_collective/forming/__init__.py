"""How processes find each other and become a group.

Each rank first learns its `Placement`: from its launcher (launchers.py), or through a key-value
store (store.py). The ranks then gather at rank 0 (rendezvous.py), and link up in tracks
(mesh.py, links.py) that suit how far apart they are (distance.py).
"""
